import json
import queue
import threading
import time

questions, answers = queue.Queue(), queue.Queue()


def work():
    while data := questions.get():
        time.sleep(data.get("sleep_s", 0))
        answers.put(data["n"])


def model_fn(model_dir):
    threading.Thread(target=work, daemon=True).start()


def transform_fn(model, body, content_type, accept):
    questions.put(json.loads(body))
    return json.dumps({"n": answers.get()}), accept
