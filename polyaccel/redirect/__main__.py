"""`python -m polyaccel.redirect [-m] script ...`, for launchers such as torchrun and srun."""

import sys

from polyaccel.redirect import redirect_cuda, run_script

USAGE = """\
usage: python -m polyaccel.redirect [-m] script [argument ...]

Run a program written for CUDA on the device that POLYACCEL_DEVICE names, or on the best one."""


def main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return
    # `torch.distributed.launch` puts its own option for the script ahead of everything.
    ahead = [word for word in arguments[:1] if word.startswith(("--local-rank=", "--local_rank="))]
    arguments = arguments[len(ahead) :]
    is_module = arguments[:1] == ["-m"]
    command = arguments[is_module:]
    if not command or command[0].startswith("-"):
        print(USAGE, file=sys.stderr)
        sys.exit(2)
    redirect_cuda(packages=[command[0].partition(".")[0]] if is_module else ())
    run_script([*["-m"] * is_module, command[0], *ahead, *command[1:]])


if __name__ == "__main__":
    main(sys.argv[1:])
