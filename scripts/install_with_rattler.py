"""Installs conda-forge packages on a machine that has pip but no conda: install_with_rattler.py PREFIX SPEC..."""

import asyncio
import sys

import rattler


async def install(prefix: str, specifications: list[str]) -> None:
    records = await rattler.solve(["conda-forge"], specifications, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1], sys.argv[2:]))
