"""Templates by name, for weights that come without one.

The markers and layout are each family's own. The opening sentences are not: give a system
message to use the exact words that a model was trained with.
"""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Style:
    template: str
    stops: tuple[str, ...] = ()
    tool_format: str | None = None


def _template(turns: dict[str, str], prompt: str, start: str = "", system: str = "") -> str:
    """Build a Jinja template from a layout for each role, or for `*`, which is any role.

    In a layout, `$` is the message's text, `@` its role and `^` the EOS token.
    """

    def jinja(layout: str) -> str:
        expression = json.dumps(layout)
        for sign, variable in (("$", "message.content"), ("@", "message.role"), ("^", "eos_token")):
            expression = expression.replace(sign, f'" ~ {variable} ~ "')
        return "{{ " + expression + " }}"

    default = (
        f"{{% if messages[0].role != 'system' %}}{jinja(system)}{{% endif %}}" if system else ""
    )
    cases = "".join(
        f"{{% if {role!r} in ('*', message.role) %}}{jinja(layout)}{{% endif %}}"
        for role, layout in turns.items()
    )
    return (
        f"{jinja(start)}{default}{{% for message in messages %}}{cases}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{jinja(prompt)}{{% endif %}}"
    )


_CHATML = _template({"*": "<|im_start|>@\n$<|im_end|>\n"}, "<|im_start|>assistant\n")

_LLAMA2 = (
    "{% for message in messages %}"
    "{% if message.role == 'system' and loop.first %}"
    "{{ bos_token ~ '[INST] <<SYS>>\\n' ~ message.content ~ '\\n<</SYS>>\\n\\n' }}"
    "{% elif message.role == 'user' %}"
    "{% if not (loop.index0 == 1 and messages[0].role == 'system') %}"
    "{{ bos_token ~ '[INST] ' }}"
    "{% endif %}"
    "{{ message.content ~ ' [/INST]' }}"
    "{% elif message.role == 'assistant' and not loop.first and loop.previtem.role == 'user' %}"
    "{{ ' ' ~ message.content ~ ' ' ~ eos_token }}"
    "{% endif %}"
    "{% endfor %}"
)

STYLES = {
    "chatml": Style(_CHATML),
    "llama2": Style(_LLAMA2, ("[INST]",)),
    "alpaca": Style(
        _template(
            {
                "system": "$\n\n",
                "user": "### Instruction:\n$\n\n",
                "assistant": "### Response:\n$^",
            },
            "### Response:\n",
            system="Complete the task that each instruction sets.\n\n",
        ),
        ("### Instruction:",),
    ),
    "vicuna": Style(
        _template(
            {"system": "$ ", "user": "USER: $ ", "assistant": "ASSISTANT: $^"},
            "ASSISTANT:",
            system="The assistant answers the user's questions helpfully. ",
        ),
        ("USER:",),
    ),
    "baichuan": Style(
        _template(
            {"system": "$", "user": "<reserved_102>$", "assistant": "<reserved_103>$"},
            "<reserved_103>",
        )
    ),
    "baichuan2": Style(
        _template(
            {"system": "$", "user": "<reserved_106>$", "assistant": "<reserved_107>$"},
            "<reserved_107>",
        )
    ),
    "falcon": Style(
        _template(
            {"system": "System: $\n", "user": "User: $\n", "assistant": "Falcon: $\n"}, "Falcon:"
        ),
        ("\nUser:",),
    ),
    "chatglm3": Style(
        _template({"*": "<|@|>\n$"}, "<|assistant|>", start="[gMASK]sop"), tool_format="chatglm3"
    ),
    "internlm2": Style(_CHATML, tool_format="internlm2"),
    "qwen-react": Style(_CHATML, tool_format="qwen-react"),
    "gorilla": Style(
        _template({"user": "USER: <<question>> $\n", "assistant": "ASSISTANT: $\n"}, "ASSISTANT: "),
        ("\nUSER:",),
        tool_format="gorilla",
    ),
}
