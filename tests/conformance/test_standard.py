"""LangChain's own suites for chat models, on every engine.

The unit suite runs on SmolLM2-135M. The integration suite runs on SmolLM2-1.7B, which can choose
and fill in a call; that is slow.
"""

import os

import pytest
from langchain_core.load import load
from langchain_tests.integration_tests import ChatModelIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests
from syrupy.filters import props

from tests.support.engines import ENGINES
from tests.support.models import LARGE, SMALL

# Its forced calls are tested in test_tools_and_schemas.py, one to a reply.
_REPEATS_CALLS = "repeats its call where exactly one is expected"
_LOOPS = "loops inside a string, or not, by the luck of the prompt"
BEYOND_DISTILGPT2 = {
    "test_tool_calling": _REPEATS_CALLS,
    "test_tool_calling_async": _REPEATS_CALLS,
    "test_tool_calling_with_no_arguments": _REPEATS_CALLS,
    "test_agent_loop": "does not choose to call a tool",
    "test_unicode_tool_call_integration": "never ends a string argument",
    "test_structured_output": _LOOPS,
    "test_structured_output_async": _LOOPS,
    "test_structured_output_pydantic_2_v1": _LOOPS,
    "test_structured_output_optional_param": _LOOPS,
}
# Random weights never end any string.
BEYOND_RANDOM_WEIGHTS = ("test_json_mode", "test_tool_choice", "test_bind_runnables_as_tools")


class OnEngine:
    runs_on = None
    repo = SMALL
    max_tokens = 100

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def kept_loaded(cls):
        cls.runs_on.hold(cls.repo)

    @property
    def chat_model_class(self):
        return self.runs_on.chat_class

    @property
    def chat_model_params(self):
        return {**self.runs_on.load_options(self.repo), **self.runs_on.chat_options}

    @property
    def standard_chat_model_params(self):
        """The suite's own, less those for a remote service."""
        return {"temperature": 0, "max_tokens": self.max_tokens, "timeout": 300, "stop": []}

    @property
    def model_override_value(self):
        # These tests look only at the reported name. test_lifecycle.py switches the weights.
        folder, name = os.path.split(self.runs_on.model(self.repo))
        return os.path.join(folder, ".", name)


class Unit(OnEngine):
    @pytest.fixture(autouse=True)
    def allowed_to_load(self, monkeypatch):
        """LangChain's "all" means its own list of partners. Anyone else must name their class."""

        def load_ours(data, **options):
            return load(data, **{**options, "allowed_objects": [self.chat_model_class]})

        monkeypatch.setattr("langchain_tests.unit_tests.chat_models.load", load_ours)

    @pytest.fixture
    def snapshot(self, snapshot):
        return snapshot(exclude=props("lc_versions", "model"))

    @property
    def init_from_env_params(self):
        return {"HF_TOKEN": "from-env"}, self.chat_model_params, {"token": "from-env"}


class Integration(OnEngine):
    repo = LARGE
    supports_json_mode = True
    supports_anthropic_inputs = True
    enable_vcr_tests = True

    @pytest.fixture(autouse=True)
    def within_the_models_reach(self, request):
        name = request.node.originalname
        if name in BEYOND_DISTILGPT2 and not self.runs_on.follows_instructions:
            pytest.skip(f"This model follows no instructions: it {BEYOND_DISTILGPT2[name]}.")
        if name in BEYOND_RANDOM_WEIGHTS and not self.runs_on.is_trained:
            pytest.skip("It needs trained weights.")

    @pytest.fixture(autouse=True)
    def room_for_escapes(self, request):
        """The model may write Japanese as `\\uXXXX`, at about six tokens a character."""
        if "unicode" in request.node.name:
            self.max_tokens = 300

    @property
    def supported_usage_metadata_details(self):
        return {"invoke": ["cache_read_input"], "stream": ["cache_read_input"]}

    def invoke_with_cache_read_input(self, *, stream=False):
        with self.chat_model_class(**self.chat_model_params, max_tokens=1) as chat:
            chat.invoke("Say it twice.")
            return chat.invoke("Say it twice.", stream=stream)


for engine in ENGINES:
    title = f"Test{engine.chat_class.__name__}"
    suites = {
        "Unit": ((Unit, ChatModelUnitTests), pytest.mark.short),
        "Integration": ((Integration, ChatModelIntegrationTests), pytest.mark.slow),
    }
    for kind, (bases, mark) in suites.items():
        globals()[title + kind] = mark(type(title + kind, bases, {"runs_on": engine}))
