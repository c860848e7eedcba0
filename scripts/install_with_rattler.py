"""Installs conda-forge packages on a machine that has pip but no conda: install_with_rattler.py PREFIX SPEC..."""

import asyncio
import sys

import rattler


def strict_form(specification: str) -> str:
    """Conda's NAME=VERSION=BUILD, whose last two parts may be missing, as rattler wants it."""
    name, version, build = [*specification.split("="), "*", "*"][:3]
    return f"{name} {version if version == '*' else version + '.*'} {build}"


async def install(prefix: str, specifications: list[str]) -> None:
    wanted = [strict_form(specification) for specification in specifications]
    records = await rattler.solve(["conda-forge"], wanted, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1], sys.argv[2:]))
