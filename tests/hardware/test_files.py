"""Presets, and hardware files key by key."""

import codecs
import re
from pathlib import Path

import pytest

import eqsat_fusion as ef
from eqsat_fusion.targets.npu.hardware.machine import PRESETS
from eqsat_fusion.targets.npu.hardware.regions import regions

NPU = ef.Hardware.load("npu")
TEXT = (PRESETS / "npu.toml").read_text("utf-8")
VALUES = {
    f"{section}.{name}".lstrip("."): value
    for section, table in [("", NPU.to_dict()), *NPU.to_dict().items()]
    if isinstance(table, dict)
    for name, value in table.items()
    if section or not isinstance(value, dict)
}
NUMBERS = [key for key, value in VALUES.items() if type(value) in (int, float)]
REQUIRED = re.findall(r"^(?!name|scales)(\w+) =", TEXT, re.M)


def loaded(folder, text):
    path = folder / "chip.toml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return ef.Hardware.load(path)


def test_npu_and_tile32():
    assert (NPU.clock_mhz, NPU.launch_cycles, NPU.element_bytes) == (1000, 500, 0)
    assert (NPU.array.rows, NPU.array.cols, NPU.array.dataflow) == (32, 32, "output_stationary")
    assert (NPU.vector.lanes, NPU.sram.bytes) == (128, 1 << 20)
    assert (NPU.dram.bytes_per_cycle, NPU.dram.latency_cycles) == (32, 100)
    assert ef.Hardware.load("tile32") == NPU.with_values({"name": "tile32", "sram.bytes": 0x8000})


@pytest.mark.parametrize(
    ("name", "side", "kibibytes"),
    [("gemmini", 16, 256 + 64), ("vta", 16, 32 + 256 + 128), ("tpuv1", 256, (24 + 4) * 1024)],
)
def test_int8_presets(name, side, kibibytes):
    hardware = ef.Hardware.load(name)
    assert (hardware.name, hardware.array.rows, hardware.array.cols) == (name, side, side)
    assert (hardware.sram.bytes, hardware.element_bytes) == (kibibytes * 1024, 1)


@pytest.mark.parametrize("scale", [1, 3])
@pytest.mark.parametrize(
    ("name", "kibibytes"),
    [("gemmini", [256, 256, 64]), ("sauria", [32, 64, 64]), ("sauria32", [128, 128, 256])],
)
def test_the_buffers_follow_the_total(name, kibibytes, scale):
    hardware = ef.Hardware.load(name)
    sram = hardware.with_values({"sram.bytes": hardware.sram.bytes * scale}).sram
    assert [end - start for _, start, end in regions(sram).values()] == [
        size * 1024 * scale for size in kibibytes
    ]


def test_area_follows_the_design():
    sram, units = 8 * 0.37 * 2**20 / 1e6, 1024 + 128
    assert NPU.area_mm2 == pytest.approx(sram + units * (7700 + 4184) / 1e6)
    assert NPU.with_values({"element_bytes": 1}).area_mm2 == pytest.approx(sram + units * 419 / 1e6)
    larger = {"sram.bytes": 1 << 21, "array.rows": 64, "array.macs_per_cell.float16": 8}
    for key, value in larger.items():
        assert NPU.with_values({key: value}).area_mm2 > NPU.area_mm2
    assert NPU.with_values({"weight_bytes": 0.5}).area_mm2 < NPU.area_mm2


def test_the_tpu_has_its_bandwidth():
    tpu = ef.Hardware.load("tpuv1")
    assert tpu.dram.bytes_per_cycle * tpu.clock_mhz * 1e6 == pytest.approx(30 * 2**30, 0.01)


@pytest.mark.parametrize("value", [-1, "8", True, float("nan"), float("inf"), [1], 2**51])
@pytest.mark.parametrize("key", NUMBERS)
def test_a_bad_number_is_named(key, value):
    with pytest.raises(ef.Error, match=f"{key.rpartition('.')[2]} is .*; expected a|newer"):
        NPU.with_values({key: value})


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("array.rows", 0, r"\[array\] rows is 0; expected a whole number from 1"),
        ("array.cols", 1.5, r"\[array\] cols is 1.5; expected a whole number"),
        ("dram.bytes_per_cycle", 0, r"\[dram\] bytes_per_cycle is 0"),
        ("array.fill_and_drain", 1, "expected true or false"),
        ("name", 7, "name is 7; expected text"),
        ("vector.op_cycles", 4, "expected a table such as"),
        ("vector.op_cycles.Exq", 4, "op_cycles.*Exq"),
        ("vector.op_cycles.Exp", -4, "op_cycles.Exp is -4"),
        ("sram", 4096, r"\[sram\] is 4096; expected a table with bytes"),
        ("sram.byte", 4096, r"\[sram\].*byte.*bytes"),
        ("sram.bytes.more", 1, "bytes is a value"),
        ("sram.weight_share", 1, r"\[sram\] weight_share and accumulator_share add up to 1;"),
        ("array.conv_rows", "w", 'conv_rows is "w"; expected "pixels" or "row"'),
        ("version", 2, "version 2 is newer"),
        ("weight_bytes", 0.1, "weight_bytes is 0.1; expected a number from 0.125 .* or 0"),
        ("array.macs_per_cell.int9", 2, "macs_per_cell.*operand type.*int9"),
        ("array.macs_per_cell.int8", 0, r"\[array\] macs_per_cell.int8 is 0"),
        ("energy.mac_pj_by_type", 2, "expected a table such as { int8 = 2 }"),
    ],
)
def test_other_bad_values(key, value, message):
    with pytest.raises(ef.Error, match=message):
        NPU.with_values({key: value})


@pytest.mark.parametrize("key", REQUIRED)
def test_a_missing_key_is_named(key, tmp_path):
    with pytest.raises(ef.Error, match=rf"chip.toml: (\[\w+\] )?{key} is missing"):
        loaded(tmp_path, re.sub(f"(?m)^{key} =.*", "", TEXT))


def test_an_error_lists_the_choices(tmp_path):
    with pytest.raises(ef.Error) as caught:
        loaded(tmp_path, TEXT.replace("output_stationary", "row"))
    assert str(caught.value).endswith(
        'chip.toml: [array] dataflow is "row"; expected "output_stationary" or "weight_stationary"'
        ' or "input_stationary"'
    )


def test_files_that_are_no_hardware(tmp_path):
    with pytest.raises(
        ef.Error, match="presets: gemmini, npu, sauria, sauria32, tile32, tpuv1, vta, cpu"
    ):
        ef.Hardware.load("tpu")
    with pytest.raises(ef.Error, match="cannot read it"):
        ef.Hardware.load(tmp_path)
    with pytest.raises(ef.Error, match=r"chip.toml: this is not valid TOML.*line 2"):
        loaded(tmp_path, 'name = "a"\nclock_mhz = 1 GHz\n')


@pytest.mark.parametrize(
    "text",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", " \r\n\r\n"),
        TEXT.replace("1048576", "0x10_0000").replace("= 1000", "= 1e3").replace("32\n", "32.0\n"),
    ],
    ids=["bom", "utf-16", "crlf", "numbers"],
)
def test_other_spellings_read_the_same(text, tmp_path):
    assert loaded(tmp_path, text) == NPU


def test_a_file_names_its_machine(tmp_path):
    assert loaded(tmp_path, TEXT.replace('name = "npu"', "")).name == "chip"


def test_with_values_makes_a_copy():
    changed = NPU.with_values({"vector.op_cycles.Exp": 9, "dram.bytes_per_cycle": 0.5})
    assert (changed.vector.op_cycles, changed.dram.bytes_per_cycle) == ((("Exp", 9),), 0.5)
    assert ef.Hardware.from_dict(changed.to_dict()) == changed != NPU == ef.Hardware.load("npu")


def test_the_manual_has_every_key(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "hardware.md").read_text("utf-8")
    whole_file = re.search(r"```toml\n(.*?)```", page, re.S)[1]
    assert loaded(tmp_path, whole_file) == NPU
    assert set(re.findall(r"^(\w+) =", whole_file, re.M)) == {k.split(".")[-1] for k in VALUES}
