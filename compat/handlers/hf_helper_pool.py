import time
from concurrent.futures import ThreadPoolExecutor

import transformers

finished = []


def work(inputs):
    time.sleep(inputs.get("sleep_s", 0))
    finished.append(inputs["n"])


def model_fn(model_dir):
    return ThreadPoolExecutor(1)


def predict_fn(data, pool):
    pool.submit(work, data["inputs"]).result()
    return {"n": finished[-1], "version": transformers.__version__}
