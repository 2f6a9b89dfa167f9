"""`lrs.steer`: steering around the user's own call to `generate()`."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from lrs.core.bundle import Bundle
from lrs.core.bundle_files import load
from lrs.core.settings import Settings
from lrs.core.site import Site, top_probability
from lrs.core.trace import Trace
from lrs.engines.hf.architecture import end_ids
from lrs.engines.hf.kept_cache import guard_caches
from lrs.engines.hf.score import score_lone_tokens
from lrs.engines.hf.signature import check_bundle
from lrs.engines.hf.states import decoder_layer, residual_stream, unwrapped
from lrs.engines.hf.steering import Steering
from lrs.engines.layers import wrapped
from lrs.engines.threads import Block
from lrs.errors import LRSError, LRSWarning

MIN_ROWS = 256
TEXT_INPUTS = {"attention_mask", "position_ids"}
PRIVATE_METHODS = ("_validate_generation_mode", "_get_logits_processor", "_get_stopping_criteria")

# A model's compiled graphs refer to its last site, so the next block reuses that if it can.
_last_site: weakref.WeakKeyDictionary[nn.Module, Site] = weakref.WeakKeyDictionary()
_steered: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_claiming = threading.Lock()


def _refuse(feature: str, fix: str) -> NoReturn:
    raise LRSError(f"lrs.steer does not support {feature}: {fix}")


def _refuse_moved(model: nn.Module, name: str) -> NoReturn:
    raise LRSError(
        f"lrs.steer relies on {type(model).__name__}.{name}, which its generate() does not use in "
        f"Transformers {transformers.__version__}: upgrade lrs, or install the Transformers release that it names"
    )


class _ReportingCriteria(StoppingCriteriaList):
    """Stopping criteria that pass on their verdict, which comes once after each new token."""

    report: Any

    def __call__(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.report(input_ids, super().__call__(input_ids, *args, **kwargs))


class _Call:
    """What one call to `generate()` tells its `Steering`."""

    def __init__(self, model: PreTrainedModel, bundle: Bundle, settings: Settings) -> None:
        self.model, self.bundle, self.settings = model, bundle, settings
        self.unreached = list(PRIVATE_METHODS)
        self.steering: Steering | None = None
        """None while the prompt is read"""
        self.prompt_ends = self.first_text = torch.ones(0)
        self.text_length = 0
        self.confidence: Tensor | None = None
        self.config: Any = None
        self.inputs: dict[str, Any] = {}
        """the model's keywords for the prompt"""

    def after_layer(self, output: Any) -> None:
        hidden = residual_stream(output, self.bundle.model.hidden_size)
        if self.steering is None:
            self.prompt_ends = hidden[:, -1].clone()
        else:
            self.steering.step(hidden)

    def see_raw_logits(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        self.text_length = input_ids.shape[1]
        if self.settings.mode == "steer" and self.settings.confidence_threshold:
            self.confidence = top_probability(logits)
        return logits

    def after_token(self, ids: Tensor, finished: Tensor) -> Tensor:
        """Returns the rows that must end."""
        going_on = ~finished.to(self.prompt_ends.device)
        if (steering := self.steering) is None:
            steering = self.steering = self._begin(len(finished))
            self.first_text = ids
            sequences, is_on = torch.arange(len(finished)), steering.in_scope & going_on
        else:
            steering.collect()
            sequences, is_on = steering.sequences, steering.is_on & going_on
            if self.settings.stop_below:
                hopeless = finished.new_tensor(steering.hopeless(is_on))
                finished, is_on = finished | hopeless, is_on & ~hopeless.to(is_on.device)
        steering.place(sequences, is_on)
        steering.prepare(self.confidence)
        return finished

    def _begin(self, rows: int) -> Steering:
        ends, network, site = self.prompt_ends, self.bundle.network, _last_site.get(self.model)
        if len(ends) != rows:
            raise LRSError("the steered layer did not see each prompt's last token: choose another layer")
        if site is None or not site.serves(network, ends.device, rows):
            site = _last_site[self.model] = Site(network, ends.device, max(rows, MIN_ROWS), dtype=ends.dtype)
        return Steering(self.bundle, self.settings, site, ends, self.text_length)

    def traces(self) -> list[Trace]:
        if self.unreached or self.steering is None or not self.text_length:
            _refuse_moved(self.model, (self.unreached or PRIVATE_METHODS[1 + bool(self.text_length) :])[0])
        traces = self.steering.traces()
        if self.config.max_length == self.first_text.shape[1] and (texts := self._plain_texts()):
            self.steering = None  # so that the second reading counts as a prompt's, and takes no step
            score_lone_tokens(self.model, self.bundle, traces, texts, end_ids(self.config))
        return traces

    def _plain_texts(self) -> list[list[int]]:
        """Each prompt and its first token, without padding. Empty if the ids are not all, as with an image."""
        if {name for name, value in self.inputs.items() if isinstance(value, Tensor)} - TEXT_INPUTS:
            return []
        if (mask := self.inputs.get("attention_mask")) is None:
            return self.first_text.tolist()
        if mask.shape[1] >= self.first_text.shape[1]:  # the prompt's opening is only in a cache
            return []
        return [ids[real].tolist() for ids, real in zip(self.first_text, pad(mask, (0, 1), value=1) > 0, strict=True)]


class _Thread(threading.local):
    """Unlike a context variable, this can be read by compiled code."""

    def __init__(self) -> None:
        self.call: _Call | None = None
        self.entered = False


class Run:
    """`traces` has one trace per generated sequence, in order, over all calls in the block."""

    def __init__(self, model: PreTrainedModel, bundle: Bundle, settings: Settings) -> None:
        self.traces: list[Trace] = []
        self.settings = settings
        self._model, self._bundle = model, bundle
        self._block, self._here = Block(), _Thread()
        self._turn = threading.RLock()
        self._open = True

    def _current_call(self) -> _Call | None:
        """None for a caller outside the block, who gets the stock model."""
        call = self._here.call
        if call is None and (self._here.entered if torch.compiler.is_compiling() else self._block.is_inside()):
            _refuse(
                "running the model except through model.generate(), looked up inside the block",
                "use lrs.score, outside the block, for existing text",
            )
        return call

    def _reached(self, name: str) -> _Call | None:
        call = self._current_call()
        if call is not None and name in call.unreached:
            call.unreached.remove(name)
        return call

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call, output = self._current_call(), forward(*args, **kwargs)
        if call is not None:
            call.after_layer(output)
        return output

    def _generate(self, generate: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._block.is_inside():
            warnings.warn(
                "this call of generate() is not steered: it comes from outside the model's lrs.steer block. "
                "To steer it, start its thread or task inside the block.",
                LRSWarning,
                stacklevel=3,
            )
            return generate(*args, **kwargs)
        if kwargs.get("custom_generate") is not None:
            _refuse("custom_generate", "drop that argument")
        with self._turn:
            if not self._open:
                raise LRSError("generate() began after its lrs.steer block had ended: join its thread inside the block")
            if self._here.call is not None:
                _refuse("generate() inside generate()", "drop token_healing or the callback that generates")
            call = self._here.call = _Call(self._model, self._bundle, self.settings)
            try:
                output = generate(*args, **kwargs)
                traces = call.traces()
            except BaseException:
                if call.steering and self.settings.mode == "steer":
                    guard_caches(kwargs.values(), None)
                raise
            finally:
                self._here.call = None
            if call.steering and any(any(trace.steered) for trace in traces):
                returned = output.values() if isinstance(output, dict) else ()
                guard_caches([*kwargs.values(), *returned], len(call.steering.passes))
            self.traces += traces
            return output

    def _batch_continuously(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._block.is_inside():
            _refuse("continuous batching", "call generate() on a padded batch, or serve with vLLM")
        return method(*args, **kwargs)

    def _validate_generation_mode(self, validate: Any, /, *args: Any, **kwargs: Any) -> None:
        if self._reached("_validate_generation_mode"):
            self._check_decoding(*[*args, *kwargs.values()][:2])
        validate(*args, **kwargs)

    def _check_decoding(self, mode: Any, config: Any) -> None:
        if mode.value not in ("greedy_search", "sample"):
            _refuse(mode.value.replace("_", " "), "decode greedily or sample, with num_beams=1 and no assistant")
        if not config.use_cache:
            _refuse("use_cache=False, which recomputes earlier tokens unsteered", "pass use_cache=True")
        if config.guidance_scale not in (None, 1):
            _refuse("guidance_scale, which runs the model twice a token", "drop that argument")
        if self.settings.stop_below and config.eos_token_id is None:
            _refuse("stop_below without an end token, as a dropped row would run on", "pass eos_token_id")

    def _get_logits_processor(self, build: Any, /, *args: Any, **kwargs: Any) -> LogitsProcessorList:
        call, processors = self._reached("_get_logits_processor"), build(*args, **kwargs)
        if call is None:
            return processors
        call.config, call.inputs = kwargs["generation_config"], dict(kwargs["model_kwargs"])
        return LogitsProcessorList([call.see_raw_logits, *processors])

    def _get_stopping_criteria(self, build: Any, /, *args: Any, **kwargs: Any) -> StoppingCriteriaList:
        call, criteria = self._reached("_get_stopping_criteria"), build(*args, **kwargs)
        if call:
            criteria = _ReportingCriteria(criteria)
            criteria.report = call.after_token
        return criteria

    def _attach(self, undo: ExitStack) -> None:
        model = self._model
        undo.enter_context(self._block.entered())
        self._here.entered = True
        undo.enter_context(wrapped(decoder_layer(model, self._bundle.layer), "forward", self._forward))
        for name in (*PRIVATE_METHODS, "generate"):
            if not hasattr(model, name):
                _refuse_moved(model, name)
            undo.enter_context(wrapped(model, name, getattr(self, "_" + name.lstrip("_"))))
        for name in ("generate_batch", "init_continuous_batching"):
            if hasattr(model, name):
                undo.enter_context(wrapped(model, name, self._batch_continuously))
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
    with ExitStack() as undo:
        with _claiming:
            if inner in _steered:
                raise LRSError("this model is already inside an lrs.steer block; blocks cannot be nested or overlap")
            _steered.add(inner)
        undo.callback(_steered.discard, inner)
        check_bundle(inner, bundle)
        run._attach(undo)
        yield run
