"""A chat window with a Stop button: `python examples/chat_window.py [MODEL] [--say TEXT]`.

Without MODEL, it opens the bundle in the folder `model` next to this file, which is where a frozen app keeps it.
"""

import argparse
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QCloseEvent, QFont, QTextCharFormat, QTextCursor
from PySide6.QtWidgets import QApplication, QGridLayout, QLabel, QLineEdit, QPlainTextEdit, QPushButton, QWidget

import treespec


class ChatWindow(QWidget):
    # The model runs in a worker thread, which may update the widgets only through these signals.
    wrote = Signal(str)
    reported = Signal(str)
    finished = Signal()

    def __init__(self, load: Callable[..., treespec.Model]) -> None:
        super().__init__(windowTitle="treespec")
        self.transcript, self.status = QPlainTextEdit(readOnly=True), QLabel(wordWrap=True)
        self.status.setTextFormat(Qt.TextFormat.PlainText)
        self.entry = QLineEdit(placeholderText="Ask something, and press Enter")
        self.stop = QPushButton("Stop")
        self.entry.setEnabled(False)
        self.stop.setEnabled(False)
        layout = QGridLayout(self)
        layout.addWidget(self.transcript, 0, 0, 1, 2)
        layout.addWidget(self.entry, 1, 0)
        layout.addWidget(self.stop, 1, 1)
        layout.addWidget(self.status, 2, 0, 1, 2)
        self.resize(640, 420)

        self.entry.returnPressed.connect(self._send)
        self.stop.clicked.connect(self._cancel)
        self.wrote.connect(self._append)
        self.reported.connect(self.status.setText)
        self.finished.connect(self._enable_entry)
        self._model: treespec.Model | None = None
        self._stream: treespec.Stream | None = None
        self._is_closing = False
        self._worker = ThreadPoolExecutor(1)
        self._worker.submit(self._load, load)

    def _load(self, load: Callable[..., treespec.Model]) -> None:
        try:
            self._model = load(progress=self._report_progress)
            self._chat = self._model.chat()
            # The first reply on a device also measures its latency profile.
            self._model.generate("Hello", max_tokens=1)
        except treespec.TreespecError as error:
            self.reported.emit(str(error))
            return
        self.reported.emit(f"{self._model.name} on {self._model.device}")
        self.finished.emit()

    def _report_progress(self, stage: str, done: int, total: int) -> None:
        if self._is_closing:
            raise InterruptedError  # an exception from this callback cancels the load
        self.reported.emit(f"{stage}: {done / max(total, 1):.0%}")

    def _send(self) -> None:
        if not (text := self.entry.text().strip()):
            return
        try:
            self._stream = self._chat.stream(text)  # nothing is computed until the stream is read
        except treespec.TreespecError as error:
            self.status.setText(str(error))
            return
        self.entry.clear()
        self.entry.setEnabled(False)
        self.stop.setEnabled(True)
        self._append(f"{text}\n", QFont.Weight.Bold)
        self._worker.submit(self._read, self._stream)

    def _read(self, stream: treespec.Stream) -> None:
        try:
            for event in stream:
                self.wrote.emit(event.answer)
                if reply := event.reply:
                    speed = len(reply.token_ids) / (reply.decode_s or 1)
                    self.reported.emit(f"{len(reply.token_ids)} tokens, {speed:.0f} a second ({reply.finish_reason})")
        except treespec.TreespecError as error:
            self.reported.emit(str(error))
        self.wrote.emit("\n\n")
        self.finished.emit()

    def _append(self, text: str, weight: QFont.Weight = QFont.Weight.Normal) -> None:
        style, cursor = QTextCharFormat(), self.transcript.textCursor()
        style.setFontWeight(weight)
        cursor.movePosition(QTextCursor.MoveOperation.End)
        cursor.insertText(text, style)
        self.transcript.setTextCursor(cursor)

    def _enable_entry(self) -> None:
        self.stop.setEnabled(False)
        self.entry.setEnabled(True)
        self.entry.setFocus()

    def _cancel(self) -> None:
        if self._stream:
            self._stream.cancel()

    def closeEvent(self, event: QCloseEvent) -> None:
        self._is_closing = True
        self._cancel()
        self._worker.shutdown()
        if self._model:
            self._model.close()


def main() -> int:
    treespec.freeze_support()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=Path(__file__).with_name("model"))
    parser.add_argument("--say", metavar="TEXT", help="print the reply and exit, to check a build without a screen")
    arguments = parser.parse_args()
    if arguments.say:
        with treespec.load(arguments.model) as model:
            print(model.generate(arguments.say, max_tokens=128).answer)
        return 0
    application = QApplication([])
    window = ChatWindow(lambda progress: treespec.load(arguments.model, progress=progress))
    window.show()
    return application.exec()


if __name__ == "__main__":
    sys.exit(main())
