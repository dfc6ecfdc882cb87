"""The fabric file, what is allocated for it, and how that is stored."""

import json
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.hhem.fabric.lab import DESCRIPTION
from uniorch.builtin.frr import config
from uniorch.core.errors import InputError
from uniorch.core.fabric.file import FabricFile
from uniorch.core.formats.files import read_settings
from uniorch.hhem.fabric import store
from uniorch.hhem.fabric.layout import Layout

LEAF1, LEAF2 = DESCRIPTION["leaves"]


def spec(**changes):
    return FabricFile(**{**DESCRIPTION, **changes})


def test_the_example_is_read_also_as_windows_saves_it(tmp_path):
    example = Path(__file__).parents[3] / "examples" / "fabric.yaml"
    text = example.read_text().replace("\n", "\r\n").replace("teams: [vision, speech]", "Teams: Vision, SPEECH")
    (tmp_path / "fabric.yaml").write_bytes(text.replace(".11}", ".11/32}").encode("utf-8-sig"))
    described = read_settings(tmp_path / "fabric.yaml", FabricFile)
    assert described == read_settings(example, FabricFile)
    assert described.teams == ("vision", "speech")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"leafs": []}, "leafs: unknown key; did you mean 'leaves'"),
        ({"spines": []}, "spines: should have at least 1"),
        ({"teams": ["red", "RED"]}, "teams: 'red' is given twice"),
        ({"teams": ["red; reboot"]}, r"teams\[0\]: 'red; reboot' is not a team name"),
        ({"teams": [f"t{i}" for i in range(129)]}, "teams: should have at most 128"),
        ({"teams": list(range(128)), "leaves": [{"name": i, "address": f"10.1.0.{i}"} for i in range(65)]}, "8,192"),
        ({"leaves": [{**LEAF1, "name": "a\n no router bgp"}]}, r"leaves\[0\].name: .*\n.* is not a node name"),
        ({"leaves": [{**LEAF1, "address": "10.0.0.5/32 remote-as 1"}]}, "is not an IPv4 address"),
        ({"leaves": [{**LEAF1, "address": "fd00::1"}]}, "is not an IPv4 address"),
        ({"leaves": [{**LEAF1, "address": "127.0.0.1"}]}, "other nodes cannot reach"),
        ({"leaves": [LEAF1, {**LEAF2, "address": LEAF1["address"]}]}, "an address of its own"),
        ({"leaves": [{**LEAF1, "name": "spine"}]}, "both spine and leaf has one address"),
        ({"spines": [{**LEAF1, "external": True}]}, "cannot be external"),
        ({"pool": "10.0.0.0/8"}, "pool: 10.0.0.0/8 holds the address of 'leaf1'"),
        ({"pool": "127.0.0.0/16"}, "not a range of IPv4 host addresses"),
        ({"pool": "10.9.0.0/24"}, "no room for 2 subnets of /24"),
        ({"prefix_length": 30, "leaves": [LEAF1, LEAF2, {"name": "c", "address": "10.0.0.13"}]}, "holds 2 leaves"),
        ({"first_vni": (1 << 24) - 1}, "no room for 2 teams"),
        ({"mtu": 500}, "mtu: should be greater"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_the_remedy(tmp_path, changes, message):
    path = tmp_path / "fabric.json"
    path.write_text(json.dumps({**DESCRIPTION, **changes}, indent=1))
    with pytest.raises(InputError, match=rf"fabric.json(:\d+)?: .*{message}"):
        read_settings(path, FabricFile)


@given(st.lists(st.tuples(*[st.lists(st.integers(1, 9), min_size=1, max_size=4, unique=True)] * 2), max_size=8))
def test_numbers_are_never_shared_and_never_change_while_in_use(history):
    layout, known = Layout(), {}
    for teams, leaves in history:
        nodes = [{"name": f"n{index}", "address": f"10.0.1.{index}"} for index in leaves]
        # So tight that numbers must be reused: four subnets of six hosts.
        layout = layout.changed_to(
            spec(teams=list(map(str, teams)), leaves=nodes, pool="10.9.0.0/27", prefix_length=29)
        )
        now = {(team, leaf): layout.overlay(team, leaf) for team in layout.networks for leaf in layout.leaves}
        assert len({overlay.vni for overlay in now.values()}) == len(teams)
        assert len({overlay.address for overlay in now.values()}) == len(teams) * len(leaves)
        for (team, leaf), overlay in now.items():
            assert IPv4Address(overlay.address) in IPv4Network(layout.networks[team].subnet).hosts()
            assert known.get((team, leaf), overlay) == overlay
        known = now


def test_a_team_that_left_finds_its_network_again_even_after_a_teardown(tmp_path):
    first = Layout().changed_to(spec())
    store.save(tmp_path / "f.json", first.changed_to(spec(teams=["green", "blue"])).changed_to(None))
    again = store.load(tmp_path / "f.json").changed_to(spec(teams=["green", "red"]))
    assert again.networks["red"] == first.networks["red"]
    assert (again.networks["green"].vni, again.networks["green"].subnet) == (10002, "10.200.2.0/24")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "upgrade"),
        ({"vnis": {"red": 10000, "blue": 10000}}, "do not fit"),
        ({"hosts": {}}, "do not fit"),
        ({"spec": 5}, "restore the file"),
    ],
)
def test_a_newer_or_damaged_store_is_not_taken_for_an_empty_one(tmp_path, changes, message):
    path = tmp_path / "fabric.json"
    store.save(path, Layout().changed_to(spec()))
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
    with pytest.raises(InputError, match=message):
        store.load(path)


@pytest.mark.parametrize(
    ("changes", "teams"),
    [
        ({"teams": ["blue", "green", "red"]}, set()),
        ({"leaves": [{"name": "new", "address": "10.0.0.13"}, LEAF2, LEAF1]}, set()),
        ({"teams": ["blue"]}, {"red"}),
        ({"first_vni": 10001}, {"red"}),
        ({"mtu": 1500}, {"red", "blue"}),
        ({"leaves": [LEAF1]}, {"red", "blue"}),
    ],
)
def test_which_teams_a_change_cuts_off(changes, teams):
    layout = Layout().changed_to(spec())
    assert layout.cut_off_by(layout.changed_to(spec(**changes))) == teams


def test_a_new_leaf_adds_one_neighbor_to_the_spines_config_and_nothing_to_the_leaves():
    old = Layout().changed_to(spec(leaves=[LEAF1]))
    new = old.changed_to(spec())
    assert config.difference(old.plan("leaf1"), new.plan("leaf1")) == []
    added = [line.split() for line in config.difference(old.plan("spine"), new.plan("spine")) if "neighbor" in line]
    assert {words[1] for words in added} == {LEAF2["address"]}
    assert ["route-reflector-client"] in [words[2:] for words in added]
