"""What each operator does to layouts: the rule form, its solver, and one file per family of operators."""

import importlib
import pkgutil

# Importing a family registers its rules.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
