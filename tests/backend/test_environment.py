import os
import subprocess
import sys


def test_import_leaves_the_allocator_alone():
    script = "import keras, keras_cycle, os; assert not [n for n in os.environ if 'BFC' in n]"
    environment = {name: value for name, value in os.environ.items() if "BFC" not in name}
    environment["KERAS_BACKEND"] = "tensorflow"
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
