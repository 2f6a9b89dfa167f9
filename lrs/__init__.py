"""Latent reward steering. Importing this loads nothing heavy: each name loads on first use."""

from importlib import import_module

from lrs.about import SHIPPED_BUNDLE as SHIPPED_BUNDLE
from lrs.about import __version__ as __version__

TYPE_CHECKING = False  # importing typing would cost more than the rest of this module
if TYPE_CHECKING:
    from lrs.core.bundle import Bundle as Bundle
    from lrs.core.bundle_files import load as load
    from lrs.core.bundle_files import push as push
    from lrs.core.bundle_files import save as save
    from lrs.core.settings import Settings as Settings
    from lrs.core.trace import Trace as Trace
    from lrs.engines.hf.score import score as score
    from lrs.engines.hf.steer import steer as steer
    from lrs.engines.respondent import Respondent as Respondent
    from lrs.errors import LRSError as LRSError
    from lrs.errors import LRSWarning as LRSWarning
    from lrs.evaluation.view import view as view
    from lrs.jobs.solve import solve as solve

_HOMES = {
    "Bundle": "core.bundle",
    "LRSError": "errors",
    "LRSWarning": "errors",
    "Respondent": "engines.respondent",
    "Settings": "core.settings",
    "Trace": "core.trace",
    "load": "core.bundle_files",
    "push": "core.bundle_files",
    "save": "core.bundle_files",
    "score": "engines.hf.score",
    "solve": "jobs.solve",
    "steer": "engines.hf.steer",
    "view": "evaluation.view",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'lrs' has no attribute {name!r}")
    return getattr(import_module(f"lrs.{_HOMES[name]}"), name)
