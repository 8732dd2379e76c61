import ast

from tests.support import ROOT

LEVELS = [
    {
        "cgroups",
        "errors",
        "files",
        "lines",
        "logs",
        "oom",
        "processes",
        "resources",
        "seeds",
        "tables",
        "__init__",
    },
    {"layers", "tokenizer", "distributed", "audio", "lm", "scoring", "corpora", "lattices"},
    {"checkpoint", "optim", "losses", "data", "decoding"},
    {"trainer", "inference", "run", "batching", "records", "evaluation", "config"},
    {"cli", "launcher"},
]
LEVEL = {name: number for number, names in enumerate(LEVELS) for name in names}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_go_one_way_and_only_the_launcher_knows_hydra():
    paths = list((ROOT / "asr_core").rglob("*.py"))
    assert len(paths) > 50
    for path in paths:
        package = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for top, *rest in imports(path):
            assert top not in ("recipes", "tests", "data", "model", "train"), path
            assert top not in ("hydra", "omegaconf") or package == "launcher", path
            if top == "asr_core" and rest != ["__version__"]:
                assert LEVEL[rest[0]] <= LEVEL[package], f"{path} imports {rest[0]}"


def test_recipes_use_the_public_modules_alone():
    public = {
        "corpora",
        "data",
        "errors",
        "launcher",
        "layers",
        "losses",
        "optim",
        "tokenizer",
        "trainer",
    }
    for path in (ROOT / "recipes").glob("*/*.py"):
        for top, *rest in imports(path):
            assert top != "asr_core" or (rest[0] in public and len(rest) <= 2), path
