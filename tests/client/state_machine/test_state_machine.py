"""A server with a small quota and a data directory, beside a dict of NumPy arrays.

To search further, set TENSORHOLD_TEST_SEED to any number and TENSORHOLD_TEST_ROUNDS to more than 2, and give pytest
--timeout=0. Such a search also restarts the server in the middle of examples, which takes too long for every run.
"""

import itertools
import os

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule, run_state_machine_as_test

from tests.client.state_machine.element_rules import ElementRules
from tests.client.state_machine.harness import QUOTA, Harness
from tests.client.state_machine.name_rules import NameRules
from tests.client.state_machine.steps import RULES
from tests.servers import Server

SEED = os.environ.get("TENSORHOLD_TEST_SEED", "0")
ROUNDS = int(os.environ.get("TENSORHOLD_TEST_ROUNDS", "2"))
EVENTS = {"a refusal for memory", "VersionConflictError", "a crash", "a clean stop", "an unsaved value lost"}


class Machine(NameRules, ElementRules):
    @precondition(lambda self: ROUNDS > 2)
    @rule(crash=st.booleans())
    def restart(self, crash):
        self.harness.restart(crash=crash)


@pytest.mark.slow
def test_the_store_agrees_with_a_dict_of_arrays(device, transport, tmp_path):
    with (
        Server("--device", device, "--memory", QUOTA, "--data-dir", tmp_path) as server,
        server.connect(transport) as store,
    ):
        harness = Harness(server, store, device)
        wanted = RULES | EVENTS | ({"a write through a view"} if harness.lends else set())
        for done in itertools.count():
            missing = wanted - set(+harness.counts)
            if done >= ROUNDS and not missing:
                break
            # What Hypothesis draws from a seed changes with the code, so a rule that it missed gets some more rounds.
            assert done < ROUNDS + 8, f"these never happened: {missing}"
            machine = seed(f"{SEED} {device} {transport} {done}")(lambda: Machine(harness))
            run_state_machine_as_test(machine, settings=settings(max_examples=6, stateful_step_count=35))
            harness.restart(crash=done % 2 == 0)
