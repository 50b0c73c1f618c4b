"""The template process. It joins the front first, so that even a hang in torch has a stack."""

import gc

from stoker.ipc import attach, capture_output, descriptors_from_arguments, use_record_mark


def main() -> None:
    fds = descriptors_from_arguments()
    channel = attach(fds)
    use_record_mark(fds.shared)
    capture_output()
    # Importing torch makes a great many objects and next to no garbage. Collecting is time lost.
    gc.disable()
    from stoker.template._forking import follow_orders

    gc.freeze()
    gc.enable()
    follow_orders(fds, channel)


if __name__ == "__main__":
    main()
