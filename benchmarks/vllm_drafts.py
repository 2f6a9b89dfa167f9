"""How many drafts a server accepts, with and without steering: `python -m benchmarks.vllm_drafts URL PROBLEMS`.

The server needs --latent-steering and --speculative-config, and no other clients.
"""

import argparse
import re
from contextlib import closing

import httpx

import lrs
from benchmarks.timing import show
from lrs.engines.openai import OpenAIEngine
from lrs.engines.protocol import Sampling
from lrs.tasks.problems import read_problems


def counts(url: str) -> list[float]:
    """Tokens that the drafter proposed, and those of them that the model accepted."""
    text = httpx.get(f"{url}/metrics", timeout=60).text
    patterns = (rf"^vllm:spec_decode_num_{kind}_tokens_total\{{.*\}} (\S+)$" for kind in ("draft", "accepted"))
    return [sum(map(float, re.findall(pattern, text, re.MULTILINE))) for pattern in patterns]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("problems")
    parser.add_argument("--bundle", default=lrs.SHIPPED_BUNDLE, help="the server's bundle")
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64)
    arguments = parser.parse_args()
    bundle = lrs.load(arguments.bundle)
    chats = [bundle.prompt.chat(problem.text) for problem in read_problems(arguments.problems)[: arguments.count]]
    with closing(OpenAIEngine(arguments.url)) as engine:
        for mode in ("off", "steer"):
            before, settings = counts(arguments.url), bundle.settings_for({"mode": mode, "scope": "all"})
            answers = engine.generate(chats, Sampling(max_tokens=arguments.tokens), settings)
            drafted, accepted = (int(now - then) for now, then in zip(counts(arguments.url), before, strict=True))
            tokens = sum(answer.tokens for (answer,) in answers)
            show(
                mode=mode, tokens=tokens, drafted=drafted, accepted=accepted, rate=round(accepted / max(drafted, 1), 3)
            )


if __name__ == "__main__":
    main()
