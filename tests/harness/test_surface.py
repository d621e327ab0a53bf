"""Release 419b776's public surface. Additions are fine; a removal or a change fails."""

import json

import pytest
from surface import surface

from support import ROOT

RELEASED = json.loads((ROOT / "tests/harness/surface_419b776.json").read_text())


@pytest.fixture(scope="module")
def now():
    return surface()


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_public_name_takes_what_it_took(now, name):
    before, after = RELEASED["signatures"][name], now["signatures"][name]
    required = {name for name, _, default in before if default is None}  # They may gain a default.
    after = [[name, kind, None if name in required else default] for name, kind, default in after]
    assert [one for one in after if one in before] == before
    positional = [one for one in before if one[1].startswith("POSITIONAL")]
    assert after[: len(positional)] == positional
    added = [one for one in after if one not in before]
    assert all(default is not None or kind.startswith("VAR") for _, kind, default in added)


@pytest.mark.parametrize("part", ["fields", "choices"])
def test_config_fields_and_the_choices_of_flags_stay(now, part):
    assert all(set(listed) <= set(now[part][name]) for name, listed in RELEASED[part].items())


def test_flags_keep_their_types_and_defaults(now):
    assert {name: now["flags"].get(name) for name in RELEASED["flags"]} == RELEASED["flags"]


@pytest.mark.parametrize("part", ["cases", "row_keys"])
def test_case_names_and_stored_keys_stay(now, part):
    assert set(RELEASED[part]) - set(now[part]) == set()
