"""Installs the last commit as a wheel and from a git URL, each in a clean venv, and runs the README's first example."""

import pathlib
import re
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).resolve().parent.parent


def run(*command, cwd):
    subprocess.run([str(part) for part in command], cwd=cwd, check=True)


def check(requirement, folder, example):
    folder.mkdir()
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    python = folder / "venv" / "bin" / "python"
    install = (python, "-m", "pip", "install", "--quiet")
    torch = re.search(r"^torch==.*", (ROOT / "requirements-dev.txt").read_text("utf-8"), re.M)[0]
    run(*install, torch, f"shardwise @ {requirement}", cwd=folder)
    run(python, "-W", "error", "-c", "import shardwise", cwd=folder)  # with the core dependencies alone
    run(*install, f"shardwise[huggingface] @ {requirement}", cwd=folder)
    (folder / "train.py").write_text(example, "utf-8")
    run(folder / "venv" / "bin" / "shardwise", "run", "-n", "2", "train.py", cwd=folder)
    print(f"ok: {requirement}")


def main():
    example = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"), re.M | re.S)[1]
    with tempfile.TemporaryDirectory() as name:
        scratch, url = (
            pathlib.Path(name),
            ROOT.as_uri().replace("file://", "git+file://localhost"),
        )  # older pips need a host
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", scratch, url, cwd=scratch)
        check(next(scratch.glob("*.whl")).as_uri(), scratch / "wheel", example)
        check(url, scratch / "git", example)


if __name__ == "__main__":
    main()
