"""`lrs features`, and the pages on which answers and features can be read."""

import json
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch

import lrs
from lrs.engines.hf.states import layer_states
from lrs.evaluation.report import Report
from lrs.training.store import TraceStore
from tests import tiny
from tests.evaluation.test_eval import tags

MARKUP = "</p></article><script>document.title = 'run'</script><img src=x onerror=\"document.title = 'run'\">"


@pytest.fixture
def bundle(cli, lab, tmp_path):
    """With sparse codes and a store beside it, which keeps only some of each trace's states."""
    made = tiny.with_feature_ids(tiny.bundle(lab.model, layer=2))
    sae = replace(made.network.sae, activation="relu", threshold=torch.full((24,), 1.0))
    lrs.save(replace(made, network=replace(made.network, sae=sae)), tmp_path / "bundle")
    cli("collect", *lab.flags, "--states-per-trace", 12, "--out", tmp_path / "bundle.traces")
    return tmp_path / "bundle"


def test_each_figure_and_example_is_that_of_the_stored_states(cli, lab, bundle):
    found, opened, store = cli("features", bundle), lrs.load(bundle), TraceStore(bundle.with_suffix(".traces"))
    network, tokenizer = opened.network, tiny.tokenizer()
    codes = network.sae.encode(torch.cat([store.read(i).states for i in range(store.shard_count)]))[0].requires_grad_()
    (slopes,) = torch.autograd.grad(network.reward.logit(network.reward.forward(codes)[0]).sum(), codes)
    assert sorted(feature["id"] for feature in found) == list(range(100, 124))
    assert [feature["moved"] for feature in found] == sorted((feature["moved"] for feature in found), reverse=True)
    for feature in found:
        own = codes[:, index := feature["id"] - 100].detach()
        assert feature["share_active"] == pytest.approx((own != 0).float().mean().item())
        assert feature["reward_weight"] == pytest.approx(
            float(slopes[:, index].mean() * own.std(correction=0)), abs=1e-4
        )
        logits = lab.model.lm_head(lab.model.model.norm(network.decoder[index]))
        assert feature["promotes"][0] == tokenizer.decode([logits.argmax()])
    examples = [feature["examples"] for feature in found]
    assert sum(map(bool, examples)) > 20

    def activations(example, index):
        """At each place where the example's text stands: a short one may be in several traces."""
        passage = example["before"] + example["token"]
        for trace in store.traces():
            if (start := trace.response.find(passage + example["after"])) >= 0:
                ids = opened.prompt.chat(trace.problem).token_ids(tokenizer)
                (states,) = layer_states(lab.model, 2, [ids + tokenizer.encode(trace.response[:start] + passage)])
                yield network.sae.encode(states)[0][-1, index].item()

    for feature in found:
        for example in feature["examples"][:2]:
            assert pytest.approx(example["activation"], rel=0.02) in activations(example, feature["id"] - 100)


def test_a_bundle_holds_examples_only_if_asked_and_view_then_shows_them(cli, lab, bundle, tmp_path):
    def view():
        return lrs.view(lab.model, tiny.tokenizer(), bundle, "Why?", 20, reward_threshold=1).html()

    found = cli("features", bundle, "--out", tmp_path / "features.html")
    assert len(list(bundle.iterdir())) == 3 and 'href="features.html#feature-1' in view()
    assert tags((tmp_path / "features.html").read_text()).count("article") == 24
    cli("features", bundle, "--keep")
    shutil.rmtree(bundle.with_suffix(".traces"))
    assert cli("features", bundle) == found
    links = [part.partition('"')[0] for part in view().split('href="#')[1:]]
    assert len(links) == 10 and all(f'id="{link}"' in view() for link in links)

    lrs.save(tiny.bundle(lab.model, seed=5), bundle)
    with pytest.raises(SystemExit, match=r"keeps no examples.* --traces"):
        cli("features", bundle)


def test_a_store_of_another_layer_is_refused(cli, lab, bundle, tmp_path):
    lrs.save(tiny.bundle(lab.model, layer=1), tmp_path / "other")
    with pytest.raises(SystemExit, match="states of layer 2"):
        cli("features", tmp_path / "other", "--traces", bundle.with_suffix(".traces"))


def test_the_shipped_bundle_describes_every_feature():
    found = lrs.features()
    assert len(found) == lrs.load(lrs.SHIPPED_BUNDLE).network.sae.latents and found[0].examples and found[0].promotes


@pytest.fixture
def report(lab, tmp_path):
    how = {"grader": lab.grader, "max_tokens": 40, "arms": "steered", "out": tmp_path}
    return lrs.evaluate(tiny.bundle(lab.model), lab.folder / "problems.jsonl", **how)


def test_eval_writes_every_answer_and_its_page_lists_those_that_changed(report, tmp_path):
    rows = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    for name, arm in report.arms.items():
        assert [row["outcome"] for row in rows if row["arm"] == name].count("correct") == round(arm.accuracy * 80)
    page, steered = (tmp_path / "report.html").read_text(), report.arms["steered"]
    assert (page.count('class="fixed"'), page.count('class="broken"')) == (steered.fixed, steered.broken)
    assert steered.fixed and steered.broken and len(rows) == 160 and "answers" not in report.to_dict()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_the_filter_works_at_2000_problems_and_text_stays_text(report, tmp_path):
    def answer(number, arm):
        texts = {"problem": f"Problem {number}. {MARKUP}", "response": MARKUP * 9, "extracted": MARKUP}
        outcome = "correct" if (arm == "base") == (number % 4 == 0) else "wrong"
        return report.answers[0].model_copy(update=texts | {"arm": arm, "outcome": outcome})

    answers = [answer(number, arm) for arm in ("base", "steered") for number in range(2000)]
    page = Report(**vars(report) | {"answers": answers}).page().html()
    # The page's policy lets no script of ours in, so the form opens with the choices that a reader would make.
    page = page.replace("<option>broken", "<option selected>broken").replace(
        'name="words"', 'name="words" value="LEM 12"'
    )
    (tmp_path / "page.html").write_text(page)
    quiet = ["--disable-gpu", "--no-sandbox", "--no-first-run", "--disable-background-networking", "--disable-quic"]
    command = ["chromium", "--headless", *quiet, f"--user-data-dir={tmp_path}/profile", "--dump-dom"]
    shown = subprocess.run(
        [*command, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    wanted = sum(str(number).startswith("12") for number in range(0, 2000, 4))
    assert f">{wanted} of 2000</output>" in shown and shown.count('hidden="">') == 2000 - wanted
    assert "<title>Steering evaluation</title>" in shown and tags(shown).count("script") == 1
