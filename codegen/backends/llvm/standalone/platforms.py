"""The processors and systems that a function can be exported for."""

from typing import NamedTuple

from symgraph_codegen import target as targets
from symgraph_codegen.backends.llvm.standalone.machine_code import STACK_PROBE
from symgraph_codegen.target import Target

_V2 = "+sse4.2"
_V3 = f"{_V2},+avx2,+fma,+f16c"
# The levels of the x86-64 psABI. A level's name implies its features; those that the compiler asks about
# are spelled out.
_X86_LEVELS = {
    1: ("x86-64", "+sse2"),
    2: ("x86-64-v2", _V2),
    3: ("x86-64-v3", _V3),
    4: ("x86-64-v4", f"{_V3},+avx512bw,+avx512vl"),
}
# A model's name only tunes the code, which uses the instructions of its level. On Arm those are ARMv8.0's.
_X86_MODELS = {
    2: "nehalem westmere sandybridge ivybridge silvermont goldmont goldmont-plus tremont",
    3: "haswell broadwell skylake alderlake raptorlake meteorlake arrowlake znver1 znver2 znver3",
    4: "skylake-avx512 cascadelake icelake-client icelake-server tigerlake sapphirerapids znver4 znver5",
}
_ARM_MODELS = (
    "cortex-a53 cortex-a55 cortex-a57 cortex-a72 cortex-a76 cortex-a78 neoverse-n1 neoverse-n2 neoverse-v1 "
    "neoverse-v2 apple-m1 apple-m2 apple-m3 apple-m4"
)
_DEFAULT_X86_LEVELS = (4, 3, 2)
_ALIASES = {"x86_64": "x86-64", "amd64": "x86-64", "arm64": "aarch64"}
_SYSTEMS = {
    "linux": "unknown-linux-gnu",
    "musl": "unknown-linux-musl",
    "windows": "w64-windows-gnu",  # unlike "msvc", it refers to nothing that only one toolchain defines
    "macos": "apple-macosx11.0",
}


class Level(NamedTuple):
    """An instruction set. The object has a copy of the program for each of its levels."""

    number: int  # a processor runs the levels up to its own
    target: Target

    @property
    def suffix(self) -> str:
        """It ends the names of this level's functions."""
        return f".v{self.number}"

    @property
    def attributes(self) -> str:
        """Those of an LLVM function."""
        target = self.target
        return (
            f'"target-cpu"="{target.cpu}" "target-features"="{target.features}" "tune-cpu"="{target.tuning}"'
        )


class Platform(NamedTuple):
    system: str
    levels: list[Level]  # the best first

    @property
    def baseline(self) -> Target:
        """For the code that runs before the processor's level is known."""
        target = self.levels[0].target
        return Target(target.triple, "x86-64" if target.is_x86 else "generic", "")

    @property
    def attributes(self) -> str:
        """Those of every LLVM function. Debuggers and profilers need the tables by which they unwind."""
        return f'uwtable "probe-stack"="{STACK_PROBE}"' if self.needs_stack_probe else "uwtable"

    @property
    def needs_stack_probe(self) -> bool:
        return self.system == "windows" and self.baseline.is_x86

    @property
    def is_native(self) -> bool:
        """Whether this machine's own linker takes its objects."""
        return (self.baseline.is_x86, self.system) == (targets.host().is_x86, _host_system())


def _host_system() -> str:
    triple = targets.host().triple
    marks = {"windows": "-windows", "macos": "-apple-", "musl": "-musl"}
    return next((system for system, mark in marks.items() if mark in triple), "linux")


def _host_level() -> int:
    host = targets.host()
    return {64: 4, 32: 3}.get(host.vector_bytes, 2 if host.has("sse4.2") else 1)


def platform_for(cpu: str | None, system: str | None, has_lapack: bool) -> Platform:
    host, system = targets.host(), system or _host_system()
    if system not in _SYSTEMS:
        raise ValueError(f"system must be one of {', '.join(_SYSTEMS)}, not {system!r}")

    def level(number: int, architecture: str, cpu: str, features: str, tuning: str) -> Level:
        triple = f"{architecture}-{_SYSTEMS[system]}"
        target = Target(
            triple, cpu, features, host.heuristics, is_standalone=True, has_lapack=has_lapack, tuning=tuning
        )
        return Level(number, target)

    def x86(number: int, tuning: str | None = None) -> Level:
        """By default, the level that this machine runs is tuned as its JIT is."""
        default = host.cpu if host.is_x86 and number == _host_level() else _X86_LEVELS[number][0]
        return level(number, "x86_64", *_X86_LEVELS[number], tuning or default)

    def arm(tuning: str = "generic" if host.is_x86 else host.cpu) -> Level:
        return level(1, "arm64" if system == "macos" else "aarch64", "generic", "+neon,+fp-armv8", tuning)

    choices = {
        "native": [x86(_host_level())] if host.is_x86 else [arm()],
        "x86-64": [x86(number) for number in _DEFAULT_X86_LEVELS],
        **{f"x86-64-v{number}": [x86(number)] for number in _X86_LEVELS},
        **{name: [x86(number, name)] for number, names in _X86_MODELS.items() for name in names.split()},
        "aarch64": [arm()],
        **{name: [arm(name)] for name in _ARM_MODELS.split()},
    }
    name = ("x86-64" if host.is_x86 else "aarch64") if cpu is None else _ALIASES.get(cpu, cpu)
    if name not in choices:
        raise ValueError(f"cpu must be one of {', '.join(choices)}; not {cpu!r}")
    return Platform(system, choices[name])
