import csv
from pathlib import Path

import pytest

from harness.measure.flags import SHARED_CARD, throttled
from harness.plan.workloads.columns import REFERENCE
from harness.store.folder import read_rows, write_row
from harness.store.row import Failure
from tests.helpers import job_of, model_folder, stand_in_environment, stand_in_row

GIB = 2**30
NO_PRESET = stand_in_environment(None, device="stand-in card")  # Its rows need no trace.
TABLE = """\
Our jobs
Description;expected_peak_vram_gb;validation_status;math_engine_min_vram_gb;math_engine_min_vram_v2;\
math_engine_tier_gb;math_engine_tier_gb_v2;input_context_length;input_precision;source;Notes
tiny LoRA;27,5;Estimated;21,8;27;24;24;32;fp32;a guess;=1+1
tiny LoRA;5;confirmed;4;6;8;8;48;FP32;a paper;007
"""


def store(folder, status="ok", peak=30, environment=NO_PRESET, flags=(), failure=None, kernel=None, **settings):
    job = job_of(**{"device": "cuda"} | settings)
    peaks = {"peak_device_bytes": peak and peak * GIB} if status == "ok" else {}
    evidence = {"flags": list(flags), "failure": failure, "attention_kernel": kernel, **peaks}
    write_row(Path(folder), stand_in_row(job, status, environment, **evidence))


def lines_of(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_a_table_is_measured_merged_and_loaded(cli, tmp_path):
    import datasets
    import pandas

    Path("table.csv").write_text(TABLE)
    assert cli("workloads=table.csv", "device=cpu", "steps=3", "results_dir=cpu").status == 0
    refused = cli("export", "cpu", "--out", "none")
    assert (refused.status, Path("none").exists()) == (2, False)
    assert "2 row(s) on a CPU" in refused.err
    for row in read_rows(Path("cpu")):  # As if a card had run them.
        peaks = {"peak_allocated_bytes": 20 * GIB, "peak_reserved_bytes": 29 * GIB, "peak_device_bytes": 30 * GIB}
        trial = row.trial.model_copy(update={"device": "cuda"})
        on_card = {"trial": trial, "environment": stand_in_environment(), "flags": []}
        write_row(Path("rows"), row.model_copy(update=peaks | on_card))
    store("rows", "oom", seq_len=999, failure=Failure(phase="forward", message="", memory="device"))
    Path("table.csv").write_text(TABLE + "Falcon 40B;90;unverified;;;;;4,096;bf16;;\n")

    result = cli("export", "rows", "--out", "first", "--dataset", "table.csv")
    assert all(words in result.out for words in ("Replaced line 3", "Added beside line 4", "Line 5 passes")), result
    replaced, theirs, beside, unmatched = lines = lines_of("first/dataset.csv")
    assert list(replaced)[:25] == list(REFERENCE)
    assert [(line["expected_peak_vram_gb"], line["validation_status"]) for line in lines] == [
        ("30", "confirmed"),
        ("5", "confirmed"),
        ("30", "confirmed"),
        ("90", "unverified"),
    ]
    assert [replaced[name] for name in list(REFERENCE)[7:11]] == ["-27.3", "-10", "-20", "-40"]
    assert (replaced["previous_expected_peak_vram_gb"], replaced["previous_source"]) == ("27.5", "a guess")
    assert [beside[name] for name in list(REFERENCE)[3:11]] == [""] * 8
    assert (replaced["Notes"], theirs["Notes"], unmatched["input_context_length"]) == ("'=1+1", "007", "4096")
    # Rows of its own model, 30 GiB each, would have pulled the estimate up.
    unaided = cli("estimate", "model=tiny", "precision=fp32", "seq_len=32", "gpu=h100-80gb", "--json").json[0]
    assert float(replaced["harness_estimate_gib"]) == round(unaided["peak_device_bytes"] / GIB, 3)
    assert replaced["least_capacity_gib"] == "21"
    assert "27.3%" in Path("first/README.md").read_text()

    loaded = datasets.load_dataset("first", split="train", cache_dir=str(tmp_path / "cache"))
    assert list(loaded["input_context_length"]) == [32, 48, 48, 4096]
    assert len(datasets.load_dataset("first", "out_of_memory", split="train", cache_dir=str(tmp_path / "cache"))) == 1
    for frame in (pandas.read_csv("first/dataset.csv"), pandas.read_parquet("first/dataset.parquet")):
        assert frame["expected_peak_vram_gb"].tolist() == [30, 5, 30, 90]

    assert "No row changed" in cli("export", "rows", "--out", "second", "--dataset", "first/dataset.csv").out
    assert cli("export", "rows", "--out", "first", "--dataset", "first/dataset.csv").status == 2
    assert contents("first") == contents("second")


def test_only_sound_gpu_measurements_are_confirmed(cli):
    for peak in (10, 12, 50):
        store("rows", peak=peak, flags=[throttled(["heat"])])
    store("rows", seq_len=40, flags=[SHARED_CARD])
    store("rows", seq_len=41, peak=None)
    store("rows", "skipped", seq_len=42)
    store("rows", "oom", seq_len=43, flags=[SHARED_CARD])
    store("rows", "oom", seq_len=44, failure=Failure(phase="load", message="", memory="host"))
    assert "2 row(s) with spoiled memory" in cli("export", "rows", "--out", "out").out
    (line,) = lines_of("out/dataset.csv")
    assert (line["expected_peak_vram_gb"], line["runs"], line["tokens_per_s"]) == ("12", "3", "")
    assert not Path("out/out_of_memory.csv").exists()


@pytest.mark.parametrize("other", [{"lora": {"rank": 8}}, {"gpus": 2}, {"method": "qlora"}, {"kernel": "sdpa_math"}])
def test_another_job_replaces_nothing(cli, other):
    Path("table.csv").write_text(TABLE.replace("tiny LoRA", "tiny LoRA FA2"))
    store("rows", **other)
    cli("export", "rows", "--out", "out", "--dataset", "table.csv")
    assert [line["expected_peak_vram_gb"] for line in lines_of("out/dataset.csv")] == ["27.5", "5", "30"]


def test_odd_cells_pass_through_with_a_word(cli):
    Path("table.csv").write_text(TABLE.replace("Estimated", "Estimated.").replace("5;confirmed", "5 GB;rumour"))
    store("rows")
    out = cli("export", "rows", "--out", "out", "--dataset", "table.csv").out
    assert all(words in out for words in ("Replaced line 3", "Line 4 is never", "switch: expected_peak_vram_gb")), out


def test_nothing_private_is_published(cli, tmp_path):
    Path("alice").mkdir()
    Path("alice/alice.txt").write_text("some words")
    private = {"model": model_folder(Path("alice"), "llama"), "data": "alice/alice.txt", "tokenizer": "alice"}
    store("rows", **private)
    store("rows", "oom", failure=Failure(phase="load", message="/home/alice"), model=str(tmp_path / private["model"]))
    assert cli("export", "rows", "--out", "out").status == 0
    assert [name for name, content in contents("out").items() if b"alice" in content] == []
    assert len(contents("out")) == 5


def test_files_of_others_are_never_overwritten(cli):
    store("rows")
    Path("README.md").write_text("mine")
    assert (cli("export", "rows", "--out", ".").status, Path("README.md").read_text()) == (2, "mine")
    assert cli("export", "rows", "--out", "README.md").status == 2
