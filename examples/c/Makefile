# make          builds build/main, which needs no Python
# make check    checks that it prints what Python does
# make valgrind runs it under valgrind, which has no AVX-512: use `make clean valgrind TARGET=x86-64-v3`

PYTHON ?= python
TARGET ?= host
CFLAGS ?= -O2 -std=c99 -Wall -Wextra -pedantic

INPUT_encoder = ids=int64[batch,seq]
INPUT_tracker = vectors=float32[rows,64]

build/main: main.c build/encoder.o build/tracker.o
	$(CC) $(CFLAGS) -Ibuild $^ -o $@ -lm -pthread

build/%.bgx: models.py
	mkdir -p build
	$(PYTHON) -m brograph compile models.py:$* --input '$(INPUT_$*)' --target $(TARGET) -o $@

build/%.o build/%.h build/%.weights: build/%.bgx
	$(PYTHON) -m brograph export $< -o build

check: build/main
	build/main > build/c.txt
	$(PYTHON) models.py > build/python.txt
	diff build/python.txt build/c.txt
	cat build/c.txt

valgrind: build/main
	valgrind --quiet --error-exitcode=1 --leak-check=full --errors-for-leak-kinds=all build/main

clean:
	rm -rf build

.PHONY: check valgrind clean
.SECONDARY:
