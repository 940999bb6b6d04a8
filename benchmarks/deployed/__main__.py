import sys

from benchmarks.deployed import FILES

if unknown := [name for name in sys.argv[1:] if name not in FILES]:
    sys.exit(f"no file is named {unknown[0]}; the names are {', '.join(FILES)}")
for name in sys.argv[1:] or FILES:
    print(name, FILES[name].file(), flush=True)
