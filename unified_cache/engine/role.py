"""What a server does with a prompt. /pd_role_switch changes it while the server runs."""

from enum import Enum

from sglang.srt.runtime_context import get_disagg


class Role(Enum):
    STANDALONE = "null"
    PREFILL = "prefill"
    """It sends each chunk to a decode server, which may read those slots until the release."""
    DECODE = "decode"
    """It receives FULL KV from its hit on, the last window, and the state after the prompt."""
    UNCACHED_DECODE = "decode without --disaggregation-decode-enable-radix-cache"
    """Only a switch leads here. SGLang then expects an empty cache: it would leak the slots under
    a hit, and may not evict.
    """


_BY_MODE = {role.value: role for role in Role}


def current_role() -> Role:
    settings = get_disagg()
    role = _BY_MODE[settings.disaggregation_mode]
    if role is Role.DECODE and not settings.disaggregation_decode_enable_radix_cache:
        return Role.UNCACHED_DECODE
    return role
