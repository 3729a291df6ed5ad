"""A build_ext that keeps every core busy across libraries, and says how far it is."""

import itertools
import os
import sys
import sysconfig
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from setuptools import Extension
from torch.utils.cpp_extension import BuildExtension

JOBS = int(os.environ.get("MAX_JOBS") or 0) or len(os.sched_getaffinity(0))
# Where the files that take longest are. They start first, so that the cores finish together.
SLOWEST = ("csrc/ops/activation/", "csrc/ops/norm/", "build/units/")

# ninja is beside this Python, whose environment may not have been activated.
os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


def say(message: str) -> None:
    """The Makefile shows the lines that start like this."""
    print(f"torchops: {message}\n", end="", file=sys.stderr, flush=True)


class ParallelBuild(BuildExtension.with_options(no_python_abi_suffix=True)):
    """cpp_extension builds one library after another. Here all their files share one queue."""

    def run(self) -> None:
        self.parallel = None
        self._objects: dict[tuple[str, str], Future[list[str]]] = {}
        # Without ninja, cpp_extension changes the compiler's settings for each file.
        self._pool = ThreadPoolExecutor(JOBS if self.use_ninja else 1)
        try:
            super().run()
        finally:
            self._pool.shutdown(cancel_futures=True)

    def build_extension(self, extension: Extension) -> None:
        # The compiler is not ready for CUDA until cpp_extension makes this call.
        if not self._objects:
            self._queue_all()
        objects = (self._objects[extension.name, source].result() for source in extension.sources)
        self.compiler.link_shared_object(
            list(itertools.chain(*objects)),
            self.get_ext_fullpath(extension.name),
            libraries=extension.libraries,
            library_dirs=extension.library_dirs,
            extra_postargs=extension.extra_link_args,
            target_lang="c++",
        )

    def _queue_all(self) -> None:
        files = [(library, source) for library in self.extensions for source in library.sources]
        files.sort(key=lambda file: not file[1].startswith(SLOWEST))
        for number, (library, source) in enumerate(files, 1):
            self._objects[library.name, source] = self._pool.submit(
                self._compile, library, source, f"[{number}/{len(files)}]"
            )

    def _compile(self, library: Extension, source: str, progress: str) -> list[str]:
        name = library.name.removeprefix("torchops.libtorchops_")
        say(f"{progress} {name}: {source}")
        # Each object has a folder, in which ninja records what it was made from.
        folder = Path(self.build_temp, torch.__version__, name, source.replace("/", "-"))
        return self.compiler.compile(
            [source],
            output_dir=str(folder),
            include_dirs=library.include_dirs,
            extra_postargs={kind: [*flags] for kind, flags in library.extra_compile_args.items()},
        )
