"""Each chat template that llama.cpp ships reads back its own calls and answers."""

import re

import pytest

from tests.support.models import llama_cpp_source
from tests.support.own_replies import check_own_replies

NOT_FOR_CHAT = re.compile("tts|asr|translate", re.IGNORECASE)


@pytest.mark.slow
def test_each_template_reads_back_its_own_replies(subtests):
    paths = sorted((llama_cpp_source() / "models" / "templates").glob("*.jinja"))
    paths = [path for path in paths if not NOT_FOR_CHAT.search(path.stem)]
    assert len(paths) > 50
    for path in paths:
        with subtests.test(path.stem):
            check_own_replies(path.read_text(encoding="utf-8"))
