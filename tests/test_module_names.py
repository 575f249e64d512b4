"""pytest imports a file outside a package by its bare name, so two files of one name shadow each other."""

import collections
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_no_two_modules_on_the_tests_path_share_a_name():
    files = [*(ROOT / "tests").rglob("*.py"), *(ROOT / "examples").glob("*.py")]
    names = collections.Counter(file.stem for file in files if not file.with_name("__init__.py").exists())
    assert [name for name, count in names.items() if count > 1] == []
