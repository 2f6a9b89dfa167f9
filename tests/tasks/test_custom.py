import functools

from lrs.tasks.grading import Grader

SOURCE = "def helper():\n    return 1\n\ndef check(response, answer):\n    return helper()\n"


def test_identity_follows_the_files_content_and_not_its_place(tmp_path, monkeypatch):
    sources = {"first": SOURCE, "moved": SOURCE, "edited": SOURCE.replace("return 1", "return 0")}
    monkeypatch.syspath_prepend(tmp_path)
    for name, source in sources.items():
        (tmp_path / f"{name}_grader.py").write_text(source)
    for form in (f"{tmp_path}/{{}}_grader.py:check", "{}_grader:check"):
        first, moved, edited = (Grader(form.format(name)).identity for name in sources)
        assert first == moved != edited
        assert first.startswith("check@")
    assert Grader("exact").identity == "exact"


def test_identity_of_a_callable_follows_its_code_even_without_source():
    def typed(source):
        names = {}
        exec(source, names)
        return Grader(names["check"]).identity

    def within(response, answer, margin):
        return abs(float(response) - float(answer)) < margin

    assert typed("check = lambda r, a: 1") == typed("check = lambda r, a: 1") != typed("check = lambda r, a: 0")
    assert len({Grader(functools.partial(within, margin=margin)).identity for margin in (1, 1, 2)}) == 2
