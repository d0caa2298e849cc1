"""Tables of layers, and the command that simulates them."""

import json

import pytest

from eqsat_fusion.cli import main

OWN = "layer,c_in,c_out,out_h,out_w,kernel,stride"
MAPPED = f"{OWN},tile_c_in,tile_c_out,tile_h,tile_w,loop_order"
CONV = "Layer name, IFMAP Height, IFMAP Width, Filter Height, Filter Width, "
CONV += "Channels, Num Filter, Strides,"


@pytest.fixture
def command(tmp_path, capsys):
    def run(text, *flags):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return main(["layers", str(tmp_path / "t.csv"), *flags]), *capsys.readouterr()

    return run


@pytest.fixture
def layers(command):
    def run(text, hardware="npu"):
        status, out, err = command(text, "--json", "--hardware", hardware)
        assert status == 0, err
        return json.loads(out)["layers"]

    return run


@pytest.mark.parametrize(
    ("text", "macs"),
    [
        (f"{OWN}\na,3,8,5,6,3,2", 3 * 8 * 5 * 6 * 9),
        (f"{OWN}\na,1,1,5,6,3,1", 5 * 6 * 9),
        ("Layer,M,N,K,\r\na,5,6,7,\r\n\r\n", 5 * 6 * 7),
        ("Layer Name, M, N, K, Sparsity,\na, 5, 6, 7, 1:1,", 5 * 6 * 7),
        (f"{CONV}\na   ,12 ,9 ,3,1,4,8,2,#remark", 6 * 5 * 3 * 4 * 8),  # SCALE-Sim rounds up
        (f"{CONV}\n,,,,\na,9,9,3,3,4,8,1,", 49 * 9 * 4 * 8),
        (f"{CONV} Batch Size,\na,9,9,3,3,4,8,1,3,", 3 * 49 * 9 * 4 * 8),
        (f"{CONV.replace('IFMAP Height', 'IFMAP Width')}\na,9,5,3,3,4,8,1,", 21 * 9 * 4 * 8),
        (f"{CONV}\na_DP,9,9,3,3,4,1,1,", 49 * 9 * 4),
    ],
)
def test_each_format(layers, text, macs):
    (layer,) = layers(text)
    assert layer["layer"].startswith("a") and layer["macs"] == macs and layer["cycles"] > 0


@pytest.mark.parametrize(
    "text",
    [
        f"My network\n\n{OWN}\na,3,8,5,6,3,2\n".replace(",", ";"),
        f"{OWN}\na,3,8,5,6,3,2\n".replace(",", "\t").encode("utf-16"),
        'Stride,Kernel,Out W,Out H,M,N,K,C_OUT,C_IN,Layer\n2,3.0,"6",5E+00,1,1,1,8,3,a',
        f"{MAPPED}\na,3,8,5,6,3,2,,,,,",
        f"{OWN}\na,3,8,5,6,3,2\nTotal,3,8,5,6,3,2",
    ],
)
def test_other_spellings_read_the_same(layers, text):
    assert layers(text) == layers(f"{OWN}\na,3,8,5,6,3,2")


def test_a_mapping_is_imposed(layers):
    orders = ["pixels/c_out/c_in", "c_out/c_in/pixels"]
    rows = [f"a,64,32,1,64,1,1,32,16,1,32,{order}" for order in orders]
    inner, outer = layers("\n".join([MAPPED, *rows]), "sauria")
    assert list(outer["tiling"].items())[:3] == [("c_out", 16), ("c_in", 32), ("w", 32)]
    sums = 2 * 4 * 64 * 32  # loaded and stored, 4 bytes each
    assert inner["dram_bytes"] == 2 * 64 * 64 + 2 * 64 * 32 + sums
    assert outer["dram_bytes"] == 2 * 64 * 64 + 64 * 32 + 2 * sums
    # In each of 8 tiles: 3 blocks at the least time, one of 32, the fill, resuming, the start.
    assert inner["busy"]["matrix"] == 8 * (3 * 118 + 32 + 22 + 37 + 89) - 1


def test_the_table(command):
    status, out, _ = command(f"{OWN}\nfirst,3,8,5,6,3,2\n,3,8,5,6,3,2", "--hardware", "gemmini")
    assert status == 0 and [line[:7] for line in out.splitlines()[2:]] == [
        "first  ",
        "layer 2",
        "total  ",
    ]


def test_what_is_left_out_is_said(command):
    status, _, err = command("Layer,M,N,K,Sparsity,\nEncoder,\na,5,6,7,2:4,")
    assert status == 0 and "t.csv:2: skipped 'Encoder'" in err and "sparsity" in err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no line is the header"),
        (OWN, "no layer under the header"),
        ("c_in,c_out,out_h\n1,2,3", "t.csv:1: the header lacks out_w, kernel, stride"),
        (f"{OWN},kernel\na,3,8,5,6,3,2,5", "kernel appears twice"),
        (f"{OWN}\na,3,8,5,6,3", "t.csv:2: stride is empty"),
        (f"{OWN}\na,3,0,5,6,3,2", "c_out is '0'"),
        (f"{OWN}\na,3,1.024,5,6,3,2", "c_out is '1.024'"),
        (f"{OWN}\na,3,1,024,5,6,3,2", "more numbers than the header"),
        (f"{CONV}\na,2,9,3,3,4,8,1,", "larger than the input"),
        (f"{MAPPED}\na,3,8,5,6,3,2,3,8,5,,", "lacks tile_w, loop_order"),
        (f"{MAPPED}\na,3,8,5,6,3,2,3,8,5,6,pixels/c_in", "loop_order is 'pixels/c_in'"),
        (f"{MAPPED}\na,3,64,64,64,1,1,3,64,8,64,pixels/c_out/c_in", "accumulator buffer"),
    ],
)
def test_a_bad_table_is_explained(command, text, message):
    status, _, err = command(text, "--hardware", "sauria")
    assert status == 2 and message in err
