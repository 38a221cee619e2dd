"""The device that a study is given."""


def test_an_empty_device_is_refused_and_not_taken_for_the_cpu(cli, model, tmp_path):
    cells = tmp_path / "cells.jsonl"
    cells.write_text('{"prompt": "the sky is", "target": " blue"}\n')
    ended = cli("cohort", "run", cells, "--out", tmp_path / "out", "--model", model, "--device", "")
    assert ended.code == 2
    assert "is not cpu, cuda or cuda:N" in ended.err
