"""Another process on a shared GPU: it reads a number, and takes all memory but so many MB."""

import sys

import torch

_BLOCK = 1 << 25


def main() -> None:
    """Take the memory of the GPU that the argument names, and hold it until the input ends."""
    device = torch.device("cuda", int(sys.argv[1]))
    held = [torch.empty(1, device=device)]
    print("ready", flush=True)
    left = float(input()) * 2**20
    while (spare := int(torch.cuda.mem_get_info(device)[0] - left)) > 2 * _BLOCK:
        held.append(torch.empty(max(_BLOCK, spare // 2), dtype=torch.uint8, device=device))
    print("taken", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
