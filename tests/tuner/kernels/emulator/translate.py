"""Turns generated CUDA into C++ that calls the emulator for each PTX instruction."""

import re

from tuner.kernels.nvrtc import PRELUDE

_STRING = r'"(?:[^"\\]|\\.)*"'
_ASM = re.compile(rf"\b(?:asm|__asm__)\s*(?:volatile|__volatile__)?\s*\(((?:\s*{_STRING})+)(.*?)\);", re.DOTALL)
_KERNEL = re.compile(r'extern "C" __global__ void __launch_bounds__\([^)]*\) (\w+)\(([^)]*)\)(;| \{)')


def to_cpp(source):
    """Each kernel gets an entry, `enter_<name>`, that takes its arguments as 64-bit words."""
    entries = []

    def kernel(match):
        name, parameters, ending = match.groups()
        if ending == ";":
            return ""
        parameters = re.sub(r"(\w[\w ]*)\* ", r"emulator::Global<\1> ", parameters)
        values = ", ".join(_argument(text, f"words[{at}]") for at, text in enumerate(parameters.split(",")) if text)
        entries.append(f'extern "C" void enter_{name}(uint64_t* words) {{ {name}({values}); }}')
        return f"static void {name}({parameters}) {{"

    source = _KERNEL.sub(kernel, _ASM.sub(_assembly, source.replace(PRELUDE, "")))
    source = re.sub(r"extern __shared__ .*? (\w+)\[\];", r"uchar* \1 = emulator::shared_base();", source)
    source = re.sub(r"alignas\(\d+\) ([\w ]+) (\w+)\[(\d+)\];", r"emulator::Local<\1, \3> \2;", source)
    return "\n".join(('#define EMULATED_KERNEL\n#include "kernel.h"', source, *entries, ""))


def _argument(parameter, word):
    if pointer := re.search(r"Global<(.+)>", parameter):
        return f"{{({pointer[1]}*){word}}}"
    return f"*(CUtensorMap*){word}" if "CUtensorMap" in parameter else f"({parameter.split()[-2]}){word}"


def _assembly(match):
    text = re.sub(r"\\[nt]", " ", "".join(piece[1:-1] for piece in re.findall(_STRING, match[1])))
    lines = []
    for at, (written, value) in enumerate(re.findall(r'"([=+]?)\w"\s*\(((?:[^()]|\([^()]*\))*)\)', match[2])):
        lines.append(f"auto{'&' if written else ''} r{at} = {value};")
    for statement in re.sub(r"[{}]", " ", text).split(";"):
        lines.append(_statement(statement.strip()))
    return "{ " + " ".join(lines) + " }"


def _statement(text):
    if not text:
        return ""
    if label := re.match(r"(\w+):(?!:)(.*)", text):
        return f"{label[1]}:; {_statement(label[2].strip())}"
    if guard := re.match(r"@(!?)(\w+)\s+(.*)", text):
        return f"if ({guard[1]}reg_{guard[2]}) {_statement(guard[3])}"
    if declared := re.match(r"\.reg\s*\.(\w+)\s+(.*)", text):
        kind = "uint64_t" if declared[1].endswith("64") else "uint32_t"
        return " ".join(f"{kind} reg_{name.strip(' %')} = 0;" for name in declared[2].split(","))
    name, _, rest = text.partition(" ")
    if name.startswith("bra"):
        return f"goto {rest.strip()};"
    tokens = [token for token in re.split(r"[,|]", re.sub(r"[\[\]\s]", "", rest)) if token]
    values = " ".join(f"auto&& v{at} = {_value(token)};" for at, token in enumerate(tokens))
    operands = "".join(f"{{&v{at}, sizeof v{at}}}, " for at in range(len(tokens)))
    return (
        f'{{ static auto instruction = emulator::decode("{name}"); {values} '
        f"emulator::Operand operands[] = {{{operands}{{}}}}; "
        f"emulator::execute(instruction, operands, {len(tokens)}); }}"
    )


def _value(token):
    if register := re.fullmatch(r"%(\d+)(?:\+(-?\d+))?", token):
        return (
            f"decltype(r{register[1]})((uint64_t)r{register[1]} + {register[2]})" if register[2] else f"r{register[1]}"
        )
    if token.startswith("%%"):
        return f'emulator::special_register("{token[2:]}")'
    return "0ul" if token == "_" else token if re.match(r"-?\d", token) else f"reg_{token}"
