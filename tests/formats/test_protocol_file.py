import numpy as np
import pytest

from replaycert import BadInput, load_protocol


@pytest.fixture
def read(tmp_path):
    def write_and_load(text, encoding="utf-8"):
        (path := tmp_path / "mine.toml").write_bytes(text.encode(encoding))
        return load_protocol(path)

    return write_and_load


def test_two_lines_make_a_protocol_with_its_own_name_and_digest(read):
    protocol, default = read('extends = "default"\nutility = "select"'), load_protocol("default")
    assert (protocol.name, protocol.utility, protocol.tiers) == ("mine", "select", default.tiers)
    assert protocol.digest != default.digest


def test_tables_merge_key_by_key(read):
    protocol = read('extends = "paper"\n[gates]\nmargin = 1\n[limits]\nwrite = 0.01')
    assert (protocol.gates.margin, protocol.gates.effect_peak) == (1.0, 0.0)
    assert (protocol.limits.write, protocol.limits.energy) == (0.01, 0.021)


def test_a_file_saved_on_windows_is_the_same_protocol(read):
    text = 'extends = "paper"\nseed = 3\n'
    assert read(text.replace("\n", "\r\n"), "utf-8-sig") == read(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('extends = "default"\nutilty = "select"', "unknown field `utilty`"),
        ('extends = "default"\n[gates]\nmargn = 1', "unknown field `margn`"),
        ('extends = "default"\n[gates]\nmargin = nan', r"gates\.margin"),
        ('extends = "default"\nlayers = [2, 2, 3]', "different layers"),
        ('extends = "default"\ntiers = []', "tiers"),
        ('extends = "default"\nname = "paper"', "belongs to a shipped protocol"),
        ('extends = "default"\nversion = 2', "version 1, not 2"),
        ('utility = "select"', "`extends` must name"),
        ("extends = default", "line 1"),
        ("a = " + "[" * 20_000, "recursion"),
        ("#" * 70_000, "65,536 bytes"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_file_is_refused_by_name(text, cause, read):
    with pytest.raises(BadInput, match=cause):
        read(text)


def test_settings_may_be_numpys_or_a_range():
    default = load_protocol("default")
    for layers in range(2, 8, 2), np.arange(2, 8, 2), list(np.arange(2, 8, 2)):
        assert default.extend(layers=layers).layers == (2, 4, 6)
    assert default.extend(gates={"margin": np.float32(0.5)}).gates.margin == 0.5
    with pytest.raises(BadInput, match=r"not a protocol: .* slice"):
        default.extend(layers=slice(3))
