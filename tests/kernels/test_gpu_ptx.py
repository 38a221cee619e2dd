"""What can be known of the GPU's kernels with no card: their PTX, and what `ptxas` makes of it."""

import re
import subprocess
from functools import cache
from importlib import import_module
from importlib.metadata import files
from pkgutil import iter_modules

import pytest

from replaycert.kernels import gpu
from replaycert.kernels.gpu.compiler import ptx_of
from replaycert.kernels.gpu.device import MOST_SHARED_BYTES, Kernel
from replaycert.kernels.gpu.library import KERNELS

REGISTERS_IN_A_BLOCK = 2**16
FORBIDDEN = {
    "approximate": r"\.(approx|full)\b",
    "flushes to zero": r"\.ftz\b",
    "fusable": r"^(add|sub|mul)\.f(32|64)|^mad\..*f(32|64)",
    "rounds otherwise": r"^(add|sub|mul|fma|div|sqrt|rcp)\.r[zmp]\b",
    "narrow arithmetic": r"f16|tf32",
    "stores a byte": r"^st\..*[bsu]8$",
    "in no fixed order": r"^(atom|red)\.",
    "uses a stack": r"\.local\b|^call\b",
}
every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
text_of = cache(ptx_of)


def instructions(ptx):
    return set(re.findall(r"^\s+(?:@!?%p\d+\s+)?([a-z][\w.:]*)[\s;]", ptx, re.MULTILINE))


def faults(ptx):
    found = instructions(ptx)
    return {name for name, form in FORBIDDEN.items() if any(re.search(form, x) for x in found)}


def assembled(ptx, architecture, folder, *options):
    """What `ptxas` reports of its resources."""
    [ptxas] = (each.locate() for each in files("nvidia-cuda-nvcc-cu12") if each.name == "ptxas")
    (folder / "kernel.ptx").write_text(ptx)
    command = [ptxas, "-v", f"-arch={architecture}", *options, "kernel.ptx", "-o", "kernel.cubin"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stderr


def bytes_in_local_memory(report):
    sizes = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report)
    assert sizes, report
    return sum(map(int, sizes))


def test_no_kernel_is_left_out_of_these_checks():
    names = (f"{gpu.__name__}.{module.name}" for module in iter_modules(gpu.__path__))
    values = [value for name in names for value in vars(import_module(name)).values()]
    values += [each for value in values if isinstance(value, dict) for each in value.values()]
    assert {value for value in values if isinstance(value, Kernel)} == set(KERNELS)
    assert len({kernel.name for kernel in KERNELS}) == len(KERNELS)


@every_kernel
def test_every_instruction_is_exact(kernel):
    ptx = text_of(kernel)
    assert "ret" in instructions(ptx)
    assert not faults(ptx)


@every_kernel
def test_an_old_driver_can_read_it(kernel):
    """A driver refuses PTX that is newer than itself. This version came with the first A100."""
    assert re.findall(r"^\.(?:version|target) (.*)", text_of(kernel), re.M) == ["7.0", "sm_80"]


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("ex2.approx.f32 %r1, %r2;", "approximate"),
        ("div.full.f32 %r1, %r2, %r3;", "approximate"),
        ("fma.rn.ftz.f32 %r1, %r2, %r3, %r4;", "flushes to zero"),
        ("mul.f32 %r1, %r2, %r3;", "fusable"),
        ("@!%p1 add.f64 %rd1, %rd2, %rd3;", "fusable"),
        ("add.rz.f32 %r1, %r2, %r3;", "rounds otherwise"),
        ("add.rn.bf16 %rs1, %rs2, %rs3;", "narrow arithmetic"),
        ("st.global.b8 [%rd1], %r1;", "stores a byte"),
        ("atom.global.add.f32 %r1, [%rd1], %r2;", "in no fixed order"),
        ("st.local.b32 [%rd1], %r1;", "uses a stack"),
    ],
)
def test_an_inexact_instruction_would_be_found(line, fault):
    assert faults(f"{{\n\t{line}\n\tret;\n}}") == {fault}


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@every_kernel
def test_it_assembles_with_no_spills(kernel, architecture, tmp_path):
    report = assembled(text_of(kernel), architecture, tmp_path)
    assert bytes_in_local_memory(report) == 0, report
    [registers] = re.findall(r"Used (\d+) registers", report)
    assert int(registers) * kernel.threads <= REGISTERS_IN_A_BLOCK
    assert kernel.shared_bytes <= MOST_SHARED_BYTES


def test_a_spill_would_be_found(tmp_path):
    [kernel] = (each for each in KERNELS if each.name == "linear_gradient_128")
    cramped = re.sub(r"\.maxntid.*", ".maxnreg 32", text_of(kernel))
    assert bytes_in_local_memory(assembled(cramped, "sm_80", tmp_path)) > 0
