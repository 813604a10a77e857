"""What a server does with a prompt. /pd_role_switch changes it while the server runs."""

from enum import Enum

from sglang.srt.runtime_context import get_disagg


class Role(Enum):
    STANDALONE = "null"
    PREFILL = "prefill"
    """It sends each chunk to a decode server, which may read those slots until the release."""
    DECODE = "decode"
    """It receives FULL KV from its hit on, the last window, and the state after the prompt."""


_BY_MODE = {role.value: role for role in Role}


def current_role() -> Role:
    return _BY_MODE[get_disagg().disaggregation_mode]
