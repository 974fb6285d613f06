"""What must hold for the repository's own files."""

import ast
import shutil
import subprocess

import pytest
from bundler.files import is_litter
from bundler.vendor.record import OURS, read_record
from support.bundle import PACKAGE, ROOT
from support.workshop import git

BUNDLE = [path for name in OURS for path in [PACKAGE / name, *(PACKAGE / name).rglob("*.py")] if path.is_file()]


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_workflows_pass_actionlint():
    workflows = sorted((ROOT / ".github/workflows").glob("*.yml"))
    result = subprocess.run(["actionlint", *workflows], cwd=ROOT, capture_output=True, text=True)
    assert len(workflows) >= 2 and result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(("gh", "pushes"), [("true", True), ("echo 7", False), ("false", False)])
def test_the_weekly_sync_pushes_only_if_github_lists_no_pull_request(gh, pushes):
    workflow = (ROOT / ".github/workflows/sync.yml").read_text()
    stubs = f'git() {{ echo "git $1"; [ "$1" != diff ]; }}; python() {{ echo 9; }}; gh() {{ {gh}; }}'
    script = stubs + workflow.rpartition("run: |")[2]
    assert ("git push" in subprocess.run(["bash", "-ec", script], capture_output=True, text=True).stdout) == pushes


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_git_ignores_the_generated_files_and_only_those():
    listed = git(PACKAGE, "ls-files", "--others", "--ignored", "--exclude-standard").splitlines()
    ignored = {path for path in listed if not any(map(is_litter, path.split("/")))}
    assert ignored == {"UPSTREAM.json", *read_record(PACKAGE).files}


def test_every_function_of_the_bundle_but_a_kernel_has_annotations():
    bare = []
    for path in BUNDLE:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and not any(map(is_kernel_decorator, node.decorator_list)):
                parameters = [arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)]
                if not node.returns or any(not p.annotation and p.arg not in ("self", "cls") for p in parameters):
                    bare.append(f"{path.relative_to(ROOT)}:{node.lineno} {node.name}")
    assert BUNDLE and not bare


def is_kernel_decorator(node):
    return ast.unparse(node).partition("(")[0].rpartition(".")[2] in ("jit", "constexpr_function")
