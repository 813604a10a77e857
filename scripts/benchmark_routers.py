"""Which settings of smg and NVIDIA Dynamo send a conversation back to the worker that has it.

Agents talk to real CPU servers through the real routers, in a private network. The pools are ample,
so every miss of a follow-up turn is the router's.
"""

import os
import sys
from importlib import import_module
from tempfile import TemporaryDirectory

import click

chats, fleets, network = (
    import_module(f"support.servers.{name}") for name in ("chats", "fleets", "network")
)

SETTINGS = {
    "Smg": ["", "--cache-threshold 0.8", "--policy power_of_two", "--policy round_robin"],
    "Dynamo": ["", "--router-mode kv", "--router-mode kv --router-prefill-load-scale 8"],
}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--workers", type=click.IntRange(2), default=2)
@click.option("--agents", type=click.IntRange(1, 16), default=12)
@click.option("--rounds", type=click.IntRange(1), default=3)
def main(workers: int, agents: int, rounds: int) -> None:
    if not network.is_private():
        fleets.install()
        os.execvp(network.PRIVATELY[0], [*network.PRIVATELY, sys.executable, *sys.argv])
    print("| Router | Flags | Turns that resume | Tokens that hit |\n|---|---|---|---|")
    for router, settings in SETTINGS.items():
        with TemporaryDirectory() as folder:
            model = chats.save_model(f"{folder}/model")
            with getattr(fleets, router)(folder, model, chats.FLAGS, count=workers) as fleet:
                for flags in settings:
                    fleet.route(*flags.split())
                    played = (chats.agents(fleet, agents, seed=seed) for seed in range(rounds))
                    turns = [turn for each in played for turn in each]
                    resumed = sum(turn.resumes for turn in turns) / len(turns)
                    hits = sum(turn.hit for turn in turns) / sum(turn.prompt for turn in turns)
                    print(f"| {router} | {flags} | {resumed:.0%} | {hits:.0%} |", flush=True)


if __name__ == "__main__":
    main()
