"""`lrs.steer`: steering around the user's own call to `generate()`."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from lrs.core.bundle import Bundle
from lrs.core.bundle_files import load
from lrs.core.network import moved
from lrs.core.settings import Settings
from lrs.core.site import NOT_RUN, Site, split_output, top_probability
from lrs.core.trace import Trace, Watch
from lrs.engines.hf.signature import check_bundle
from lrs.engines.hf.states import decoder_layer, unwrapped
from lrs.engines.layers import followed_by, replaced
from lrs.errors import LRSError

MIN_ROWS = 256

# A model's compiled graphs refer to its last site, so the next block reuses that if it can.
_last_site: weakref.WeakKeyDictionary[nn.Module, Site] = weakref.WeakKeyDictionary()
_steered: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _refuse(feature: str, fix: str) -> NoReturn:
    raise LRSError(f"lrs.steer does not support {feature}: {fix}")


def _refuse_continuous_batching(*args: Any, **kwargs: Any) -> NoReturn:
    _refuse("continuous batching", "call generate() on a padded batch, or serve with vLLM")


class _ReportingCriteria(StoppingCriteriaList):
    """Stopping criteria that pass on their verdict, which comes once after each new token."""

    report: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.report(super().__call__(*args, **kwargs))


class _Call:
    """The state of one call to `generate()`. Only `stop_below` reads the device before the call ends."""

    def __init__(self, model: PreTrainedModel, bundle: Bundle, settings: Settings) -> None:
        self.model, self.bundle, self.settings = model, bundle, settings
        self.thread = threading.get_ident()
        self.device = model.device
        self.site: Site | None = None
        """None while the prompt is read"""
        self.gate = bundle.gate_for(settings)
        self.prompt_ends = torch.ones(0)
        self.in_scope = torch.ones(0, dtype=torch.bool)
        self.confidence: Tensor | None = None
        self.running = torch.ones(0, dtype=torch.bool)
        self.steps: list[tuple[Tensor, Tensor]] = []
        self.watches: list[Watch] = []
        self.dropped: set[int] = set()

    def after_layer(self, output: Any) -> None:
        hidden, _ = split_output(output)
        if self.site is None:
            self.device, self.prompt_ends = hidden.device, hidden[:, -1].clone()
        else:
            torch.ops.lrs.step(hidden, None, self.site.key)

    def see_raw_logits(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        if self.settings.mode == "steer" and self.settings.confidence_threshold:
            self.confidence = top_probability(logits)
        return logits

    def after_token(self, finished: Tensor) -> Tensor:
        """Returns the rows that must end."""
        rows = len(finished)
        if self.site is None:
            self.site = self._open_site(rows)
            # A row that is out of scope is treated like one that has ended, so later steps have nothing to check.
            self.running = self.in_scope = self._admitted(rows)
            if self.settings.stop_below:
                self.watches = [Watch(self.bundle.scorer, self.settings.stop_below) for _ in range(rows)]
        else:
            self.steps.append((self.running, self.site.results[:rows].clone()))
            if self.watches:
                finished = self._with_hopeless(finished)
        self.running = self.running & ~finished.to(self.device)
        self.site.settings[:rows, 0] *= self.running
        self.site.results[:rows] = NOT_RUN
        if self.confidence is not None:
            self.site.confidence[:rows] = self.confidence
        return finished

    def _admitted(self, rows: int) -> Tensor:
        if self.gate is None:
            return torch.ones(rows, dtype=torch.bool, device=self.device)
        if len(self.prompt_ends) != rows:
            raise LRSError("the steered layer did not see each prompt's last token, so the scope gate cannot decide")
        return moved(self.gate, self.device).admits(self.prompt_ends)

    def _with_hopeless(self, finished: Tensor) -> Tensor:
        running, results = self.steps[-1]
        going_on, rewards = (running & ~finished.to(self.device)).tolist(), results[:, 0].tolist()
        self.dropped |= {
            row for row, watch in enumerate(self.watches) if going_on[row] and watch.gives_up(rewards[row])
        }
        return finished | finished.new_tensor([row in self.dropped for row in range(len(finished))])

    def _open_site(self, rows: int) -> Site:
        site = _last_site.get(self.model)
        if site is None or not site.serves(self.bundle.network, self.device, rows):
            site = _last_site[self.model] = Site(self.bundle.network, self.device, max(rows, MIN_ROWS))
        site.settings[:] = site.settings.new_tensor(self.settings.row())
        return site

    def traces(self) -> list[Trace]:
        traces = [
            Trace(self.settings.mode, scorer=self.bundle.scorer, dropped=row in self.dropped, in_scope=in_scope)
            for row, in_scope in enumerate(self.in_scope.tolist())
        ]
        if self.steps and self.settings.mode != "off":
            running, results = (torch.stack(part, dim=1).cpu() for part in zip(*self.steps, strict=True))
            if (results[..., 1] == NOT_RUN).any():
                raise LRSError("the steered layer was bypassed, perhaps by a graph captured outside this block")
            for trace, scored, result in zip(traces, running, results, strict=True):
                trace.reward, trace.steered = result[scored, 0].tolist(), result[scored, 1].bool().tolist()
        return traces


class Run:
    """`traces` has one trace per generated sequence, in order, over all calls in the block."""

    def __init__(self, model: PreTrainedModel, bundle: Bundle, settings: Settings) -> None:
        self.traces: list[Trace] = []
        self.settings = settings
        self._model, self._bundle = model, bundle
        self._call: _Call | None = None
        self._turn = threading.RLock()
        self._open = True

    def _current_call(self) -> _Call:
        call = self._call
        if call is None or not (torch.compiler.is_compiling() or call.thread == threading.get_ident()):
            _refuse(
                "running the model except through model.generate(), looked up inside the block",
                "use lrs.score, outside the block, for existing text",
            )
        return call

    def _after_layer(self, output: Any) -> None:
        self._current_call().after_layer(output)

    def _generate(self, generate: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("custom_generate") is not None:
            _refuse("custom_generate", "drop that argument")
        with self._turn:
            if not self._open:
                raise LRSError("generate() began after its lrs.steer block had ended: join its thread inside the block")
            if self._call is not None:
                _refuse("generate() inside generate()", "drop token_healing or the callback that generates")
            self._call = _Call(self._model, self._bundle, self.settings)
            try:
                output = generate(*args, **kwargs)
                self.traces += self._call.traces()
                return output
            finally:
                self._call = None

    def _validate_generation_mode(self, validate: Any, mode: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        if mode.value not in ("greedy_search", "sample"):
            _refuse(mode.value.replace("_", " "), "decode greedily or sample, with num_beams=1 and no assistant")
        if not config.use_cache:
            _refuse("use_cache=False, which recomputes earlier tokens unsteered", "pass use_cache=True")
        if config.guidance_scale not in (None, 1):
            _refuse("guidance_scale, which runs the model twice a token", "drop that argument")
        if self.settings.stop_below and config.eos_token_id is None:
            _refuse("stop_below without an end token, as a dropped row would run on", "pass eos_token_id")
        validate(mode, config, *args, **kwargs)

    def _get_logits_processor(self, build: Any, *args: Any, **kwargs: Any) -> LogitsProcessorList:
        return LogitsProcessorList([self._current_call().see_raw_logits, *build(*args, **kwargs)])

    def _get_stopping_criteria(self, build: Any, *args: Any, **kwargs: Any) -> StoppingCriteriaList:
        criteria = _ReportingCriteria(build(*args, **kwargs))
        criteria.report = self._current_call().after_token
        return criteria

    def _attach(self, undo: ExitStack) -> None:
        model = self._model
        layer = decoder_layer(model, self._bundle.layer)
        undo.enter_context(replaced(layer, "forward", followed_by(layer.forward, self._after_layer)))
        for name in ("generate", "_validate_generation_mode", "_get_logits_processor", "_get_stopping_criteria"):
            wrapper = functools.partial(getattr(self, "_" + name.lstrip("_")), getattr(model, name))
            undo.enter_context(replaced(model, name, wrapper))
        for name in ("generate_batch", "init_continuous_batching"):
            undo.enter_context(replaced(model, name, _refuse_continuous_batching))
        undo.callback(self._close)

    def _close(self) -> None:
        # A streamer's thread may still be generating, and must not finish unsteered.
        with self._turn:
            self._open = False


@contextmanager
def steer(model: nn.Module, bundle: Bundle | str | os.PathLike[str], **settings: Any) -> Iterator[Run]:
    """Steer every `model.generate()` in the block. Settings that are not given come from the bundle."""
    bundle, inner = load(bundle), unwrapped(model)
    run = Run(inner, bundle, bundle.settings_for(settings))
    check_bundle(inner, bundle)
    if inner in _steered:
        raise LRSError("this model is already inside an lrs.steer block; blocks cannot be nested")
    with ExitStack() as undo:
        _steered.add(inner)
        undo.callback(_steered.discard, inner)
        run._attach(undo)
        yield run
