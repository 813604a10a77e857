"""Speculation with the exact model's draft, whose guesses are known beforehand."""

from unified_cache.cpu.exact import DRAFT_ERRS_AFTER

DRAFTED = 3
CHAIN = f"""
    --speculative-eagle-topk 1
    --speculative-num-steps {DRAFTED} --speculative-num-draft-tokens {DRAFTED + 1}
"""


def mtp_flags(model, folder):
    draft = model.save_draft(folder)
    return [
        *f"--speculative-algorithm NEXTN {CHAIN}".split(),
        "--speculative-draft-model-path",
        draft,
    ]


def verify_steps(output):
    """Prefill gives the first token. A step adds the right guesses, and then the target's own."""
    steps, known = 0, 1
    while known < len(output):
        guesses_from = output[known - 1 : known - 1 + DRAFTED]
        right = [token % DRAFT_ERRS_AFTER != 0 for token in guesses_from]
        steps, known = steps + 1, known + [*right, False].index(False) + 1
    return steps


def accepted_per_step(played):
    replies = [turn.reply for turn in played]
    return sum(len(r.output_ids) - 1 for r in replies) / sum(r.verify_steps for r in replies)
