"""Tells the earlier turns of a conversation from the prefixes that it shares with others."""

from collections.abc import Container, Iterator

from unified_cache.core.node import Node
from unified_cache.core.record import Kind, Record


def own_path(node: Node, hit: int, made: Container[Record] = ()) -> Iterator[Node]:
    """The nodes from `node` up, as far as only one conversation has used their points.

    Its last request resumed at `hit`, and has `made` some points that nobody else has reached.
    """
    sent_output_back = False
    while node.end:
        if node.resumable and (record := node.record) is not None and record not in made:
            # Only a conversation's own client has its output. Anyone may have its first prompt.
            sent_output_back |= node.kind == Kind.OUTPUT_END
            is_a_turn = record.turn or (sent_output_back and node.kind != Kind.FORK)
            if node.end > hit or record.reuses > 1 or not is_a_turn:
                return
        yield node
        node = node.parent


def is_unanswered_reply(node: Node) -> bool:
    is_used = node.children or (node.record is not None and node.record.reuses)
    return node.kind == Kind.OUTPUT_END and not is_used
