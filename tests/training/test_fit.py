from dataclasses import replace

import pytest
import torch

import lrs
from lrs.engines.hf.signature import signature_of
from lrs.jobs.tuning import tune as tuning
from lrs.tasks.problems import problem_key, read_problems
from lrs.training.corpus import Corpus, choose_validation
from lrs.training.store import TraceStore
from tests import tiny
from tests.training.common import SMALL, write_rows


def test_fit_equals_its_three_stages(cli, lab, fitted, traces, tmp_path):
    cli("train", "--traces", traces, "--grader", lab.grader, *SMALL, "--device", "cpu", "--out", tmp_path / "parts")
    untuned = lrs.load(tmp_path / "parts")
    assert untuned.settings.mode == "score" and untuned.scope_gate is None
    assert torch.equal(untuned.signature.states, signature_of(lab.model, tiny.tokenizer(), 2).states)
    cli("tune", "--bundle", tmp_path / "parts", "--traces", traces, "--grader", lab.grader, "--device", "cpu")

    for name in ("config.json", "weights.safetensors"):
        assert (fitted / name).read_bytes() == (tmp_path / "parts" / name).read_bytes()
    bundle = lrs.load(fitted)
    assert 0 <= bundle.validation["auroc"] <= 1 and bundle.steering["candidates"] == 4
    assert bundle.seen_problems == {problem_key(p.text) for p in read_problems(lab.folder / "problems.jsonl")}
    assert "grader.py" not in (fitted / "config.json").read_text()


def test_guide_steers_the_frozen_model_toward_the_solutions(cli, lab, traces, tmp_path):
    problems = read_problems(lab.folder / "problems.jsonl")
    rows = [{"problem": p.text, "solution": "xABABABAB"} for p in problems]
    solutions = ["--solutions", write_rows(tmp_path / "solutions.jsonl", rows), "--guide-passes", 20]
    cli("train", "--traces", traces, "--grader", lab.grader, *solutions, "--latents", 64, "--out", tmp_path / "bundle")
    bundle, tokenizer = lrs.load(tmp_path / "bundle"), tiny.tokenizer()

    def taught(**settings):
        prompts = [bundle.prompt.chat(p.text).token_ids(tokenizer) for p in read_problems(lab.folder / "others.jsonl")]
        return sum("ABAB" in tokenizer.decode(tiny.solo(lab.model, bundle, ids, 12, **settings)[0]) for ids in prompts)

    assert taught(mode="off") == 0 and taught(mode="steer", scope="all") >= 15


@pytest.mark.parametrize("recipe", [["--recipe", "paper"], ["--guide-passes", 0, *SMALL]])
def test_classifier_recipes_learn_a_label_that_the_states_show(cli, lab, tmp_path, recipe):
    """Imported traces, where right ones are in digits and wrong ones in letters."""
    words = [["1 2 3. 4 5 6.\n7 8", "a b c. d e f.\ng h"][seed % 2][seed % 5 :] for seed in range(60)]
    rows = [{"Question": f"q{seed}", "Response": text, "Label": 1 - seed % 2} for seed, text in enumerate(words)]
    labelled = ["--labelled", write_rows(tmp_path / "labelled.jsonl", rows)]

    printed = cli("fit", "--model", lab.path, *labelled, *recipe, "--layer", 0, "--out", tmp_path / "bundle")

    bundle = lrs.load(tmp_path / "bundle")
    assert printed["validation"]["auroc"] > 0.9 and "not tuned" in bundle.verdict()
    assert torch.equal(bundle.network.reward.value, bundle.network.reward.guide)
    if "paper" in recipe:
        assert (bundle.network.sae.latents, bundle.network.sae.top_k, bundle.network.relative) == (10, 3, False)
        assert (bundle.settings.reward_threshold, bundle.settings.confidence_threshold) == (0.9, 0.72)


def test_constant_recipe_moves_every_state_the_same_way(cli, lab, traces, tmp_path):
    cli("train", "--traces", traces, "--grader", lab.grader, "--recipe", "constant", *SMALL, "--out", tmp_path / "b")
    gradient = lrs.score(lab.model, tmp_path / "b", tiny.prompt(20), 2).gradient
    assert gradient.any() and torch.allclose(gradient, gradient[0], atol=1e-6)


def test_fit_can_choose_the_layer(cli, tmp_path):
    """Only the problem tells the label, and the model's first two layers attend to nothing."""
    model = tiny.saved_model(tmp_path / "model")
    for layer in model.model.layers[:2]:
        layer.self_attn.o_proj.weight.data.zero_()
    model.save_pretrained(tmp_path / "model")
    rows = [{"problem": "AB"[n % 2] * 20 + str(n), "response": "the same", "label": n % 2} for n in range(40)]
    labelled = ["--model", tmp_path / "model", "--labelled", write_rows(tmp_path / "rows.jsonl", rows)]

    printed = cli("fit", *labelled, *SMALL, "--guide-passes", 0, "--layers", 0, 3, 1, "--out", tmp_path / "bundle")

    assert printed["layer"] == 3 and printed["validation"]["auroc"] > 0.9
    assert [TraceStore(path).layer for path in sorted((tmp_path / "bundle.traces").iterdir())] == [0, 1, 3]


def test_among_tuned_layers_the_larger_gain_wins_at_a_bar_that_counts_them_all(cli, lab, tmp_path, monkeypatch):
    def rigged(bundle, *arguments):
        tuned = tune(bundle, *arguments)
        steering = tuned.steering | {"gain": float(bundle.layer == winner)}
        return replace(tuned.with_settings(mode="score"), validation=tuned.validation | {"steering": steering})

    tune, quick = (
        tuning.choose_settings,
        [*SMALL, "--guide-passes", 0, "--voting", "none", "--traces", tmp_path / "traces"],
    )
    monkeypatch.setattr(tuning, "choose_settings", rigged)
    for winner in (1, 3):
        printed = cli("fit", *lab.flags, *quick, "--layers", 1, 3, "--out", tmp_path / f"bundle-{winner}")
        assert (printed["layer"], printed["validation"]["steering"]["candidates"]) == (winner, 8)


def test_repeats_of_a_problem_never_straddle_the_split(cli, lab, tmp_path):
    texts = [f"How many {name} does one person have after buying 3 more of them?" for name in "abcdefghijkl"]
    forms = [str, str.upper, lambda text: text.replace(" ", "  "), lambda text: text.replace("3", "41")]
    rows = [{"problem": f(text), "response": "x y", "label": n % 2} for n, text in enumerate(texts) for f in forms]
    cli("collect", "--model", lab.path, "--labelled", write_rows(tmp_path / "t.jsonl", rows), "--out", tmp_path / "s")
    store = TraceStore(tmp_path / "s")
    for seed in range(5):
        corpus = Corpus([store], choose_validation(store, 0.3, seed))
        sides = [{t.problem.lower().split()[2] for t in corpus.traces(validation)} for validation in (True, False)]
        assert [len(side) for side in sides] == [4, 8] and not sides[0] & sides[1]


@pytest.mark.parametrize(("label", "cause"), [(1, "every trace is right"), (0, "every trace is wrong")])
def test_traces_of_one_kind_are_refused_and_leave_no_bundle(cli, lab, tmp_path, label, cause):
    rows = [{"problem": f"q{n}", "response": "some text", "label": label} for n in range(6)]
    with pytest.raises(SystemExit, match=cause):
        cli("fit", "--model", lab.path, "--labelled", write_rows(tmp_path / "t.jsonl", rows), "--out", tmp_path / "b")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b.traces", "t.jsonl"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--layer", 4], "layer 4 is out of range.*choose 0 to 3"),
        (["--layers", 1, -1], "layer -1 is out of range"),
        (["--layers", 1, 3, "--layer", 2], "either --layer or --layers"),
        (["--temperature", "nan"], "temperature must be finite"),
        (["--samples", 2], "set a temperature"),
        (["--latents", 513], "from 5 to 512"),
        (["--model", "/no/such/model"], "cannot load model"),
        (["--sae", "nowhere"], "no SAE"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(cli, lab, tmp_path, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        cli("fit", *lab.flags, *flags, "--out", tmp_path / "bundle")
    assert not any(tmp_path.iterdir())


def test_a_models_folder_is_never_written_over(cli, lab):
    with pytest.raises(SystemExit, match="not a bundle's"):
        cli("fit", *lab.flags, "--out", lab.path)


def test_a_store_cannot_name_code_to_run(cli, traces, tmp_path):
    with pytest.raises(SystemExit, match="name it again with --grader"):
        cli("train", "--traces", traces, *SMALL, "--out", tmp_path / "bundle")


def test_long_traces_keep_their_tail_and_an_even_spread(cli, lab, traces, tmp_path):
    cli("collect", *lab.flags, "--states-per-trace", 10, "--out", tmp_path / "thin")
    corpora = [Corpus([TraceStore(folder)], frozenset()) for folder in (traces, tmp_path / "thin")]
    pairs = list(zip(*(corpus.examples(validation=False) for corpus in corpora), strict=True))
    assert any(len(whole.states) > 10 for whole, _ in pairs)
    for whole, thin in pairs:
        assert thin.trace == replace(whole.trace, states=min(whole.trace.states, 10))
        assert torch.equal(thin.states[-8:], whole.states[-8:]) and torch.equal(thin.states[0], whole.states[0])
