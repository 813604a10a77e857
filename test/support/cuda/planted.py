"""Runs a short model check on the stand-in device, and then one with each fault in the cache."""

from collections import Counter
from unittest.mock import patch

import torch

from support.cuda import findings, model_check
from support.cuda.findings import BLOCKING_UPLOAD, DEVICE_MIX_UP, HOST_SYNC

FAULTS = {
    DEVICE_MIX_UP: "slots + torch.zeros(len(slots))",
    HOST_SYNC: "slots.tolist()",
    BLOCKING_UPLOAD: "torch.tensor([0], device=slots.device)",
}
STEPS = 100
EPISODES = [
    {"shape": "full", "page": 4, "host": "write_through", "shared": False},
    {"shape": "swa", "page": 16, "host": "write_back", "shared": False},
    {"shape": "mamba", "page": 1, "host": "write_through", "shared": False},
    {"shape": "swa+mamba", "page": 4, "host": "write_back", "shared": True},
    {"shape": "swa", "page": 1, "host": None, "shared": True},
]


def with_line(function, line):
    """The function, after one more line that seems to stand in its own file."""
    names = {"torch": torch, "function": function}
    source = f"def {function.__name__}(self, slots):\n {line}\n return function(self, slots)"
    exec(compile(source, function.__code__.co_filename, "exec"), names)
    return names[function.__name__]


def main():
    model_check.install()
    from support.model_check.walk import walk
    from unified_cache import releases

    def outcome(episodes):
        findings.found.clear()
        try:
            for number, fixed in enumerate(episodes):
                seen.update(walk(0, number, STEPS, **fixed, policy="adaptive", device="cuda"))
        except AssertionError as error:
            return error
        return "passed"

    seen = Counter()
    print("nothing planted:", outcome(EPISODES))
    print("seen:", *seen)
    pools = next(each for each in vars(releases.module("pools")).values() if is_concrete(each))
    for fault, line in FAULTS.items():
        with patch.object(pools, "free_kv", with_line(pools.free_kv, line)):
            print(f"{fault}:", outcome(EPISODES[:1]))


def is_concrete(value):
    return isinstance(value, type) and "free_kv" in vars(value) and not value.__abstractmethods__


if __name__ == "__main__":
    main()
