"""Jobs on one prompt: its answer, or the page of its base and steered answers."""

from dataclasses import replace
from typing import Any

from lrs.about import SHIPPED_BUNDLE
from lrs.core.bundle_files import load
from lrs.core.prompt import PromptStyle
from lrs.core.settings import Settings
from lrs.engines.protocol import Completion, Sampling
from lrs.engines.session import Session
from lrs.evaluation.view import view
from lrs.jobs.inputs import popped


def generate(prompt: str, bundle: str = SHIPPED_BUNDLE, model: str | None = None, **options: Any) -> Completion:
    sampling, style, opened = Sampling(**popped(options, Sampling)), popped(options, PromptStyle), load(bundle)
    settings, chat = opened.settings_for(popped(options, Settings)), replace(opened.prompt, **style).chat(prompt)
    with Session(model or opened.model.id, **options) as session:
        return session.engine(opened).generate([chat], sampling, settings)[0][0]


def save_view(prompt: str, out: str, bundle: str = SHIPPED_BUNDLE, model: str | None = None, **options: Any) -> None:
    opened = load(bundle)
    with Session(model or opened.model.id, **popped(options, "device", "dtype")) as session:
        view(session.local().model, session.local().tokenizer, opened, prompt, **options).save(out)
