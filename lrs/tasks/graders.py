"""Which grader a bundle's answers get."""

import warnings

from lrs.core.bundle import Bundle
from lrs.errors import LRSError, LRSWarning
from lrs.tasks.grading import BUILT_IN, Grader, GraderLike


def remembered(identity: str, whose: str) -> Grader:
    """A bundle or a store may come from anywhere, so it is never what names code to run."""
    if identity not in BUILT_IN:
        raise LRSError(f"{whose} were graded by your own code ({identity!r:.200}): name it again with `grader`")
    return Grader(identity)


def grader_for(bundle: Bundle | None, given: GraderLike | Grader | None, fallback: str = "auto") -> Grader:
    """The one that is given; else the bundle's; else, as a bundle of version 1 does not say, the `fallback`."""
    own = bundle.training.get("grader") if bundle else None
    if given is None:
        return remembered(own or fallback, "this bundle's answers")
    if isinstance(given, Grader):
        return given
    grader = Grader(given)
    if own not in (None, grader.identity):
        warnings.warn(
            f"this bundle was made with the grader {own!r}, not {grader.identity!r}", LRSWarning, stacklevel=2
        )
    return grader


def voter_for(bundle: Bundle | None, given: GraderLike | Grader | None) -> Grader:
    """For a vote with no gold answer, where the user's own function is not called, and votes as `exact` does."""
    is_own_code = bundle is not None and bundle.training.get("grader", "auto") not in BUILT_IN
    return Grader("exact") if given is None and is_own_code else grader_for(bundle, given)
