"""A backend that keeps what it is told, and draws each row's highest logit."""

import torch

from sampling_core import Backend, Capabilities, Status, StepResult


class RecordingBackend(Backend):
    capabilities = Capabilities(capture=True, options=("log",))

    def __init__(self, config):
        super().__init__(config)
        self.log = config.options.get("log", [])
        self.log.append(self)
        self.plans = []
        self.slots = ()
        self.appended = []
        self.closes = 0
        self.failure = None

    def prepare_step(self, plan):
        if self.failure:
            raise self.failure
        self.plans.append(plan)
        self.slots = plan.slots

    def apply_penalties(self, logits, bitmask):
        return logits[:, : self.config.vocab_size].float().clone()

    def sample(self, adjusted, raw):
        rows = len(adjusted)
        slots = torch.tensor([*self.slots, *[-1] * (rows - len(self.slots))])
        return StepResult(
            tokens=torch.where(slots < 0, 0, adjusted.argmax(1)),
            status=torch.where(slots < 0, Status.IDLE, Status.OK).int(),
            logprobs=torch.full((rows,), -torch.inf),
            ranks=torch.zeros(rows, dtype=torch.int32),
            top_ids=torch.full((rows, self.config.max_logprobs), -1),
            top_logprobs=torch.full((rows, self.config.max_logprobs), -torch.inf),
        )

    def accumulate_counts(self, tokens, status=None, undo=False):
        if self.failure:
            raise self.failure
        if undo:
            self.appended.pop()
        else:
            self.appended.append(tokens.tolist())

    def capture(self, logits, bitmask, out):
        return lambda: self.step(logits, bitmask, out)

    def close(self):
        self.closes += 1
