"""Which cards a job starts on, and whether it starts again after a failure: as it was, smaller, or on fewer cards."""

import logging
import os
from dataclasses import replace

from dinov2_win.errors import CardsLeftOut, RunError, UserError
from dinov2_win.launch.options import Launch
from dinov2_win.system import explanations, gpus

log = logging.getLogger(__name__)

_MOST_TIMES_OUT_OF_MEMORY = 2


class RankError(RunError):
    """A rank of this machine has failed."""

    def __init__(self, message: str, index: int) -> None:
        super().__init__(message)
        self.index = index


class Restarts:
    """Holds the `options` of a job's next attempt. A job that `resumes` goes on from its checkpoint in each."""

    def __init__(self, options: Launch, resumes: bool) -> None:
        self.options = options
        self._is_alone = options.nodes == 1  # The launchers of several machines could not agree on a restart.
        self._resumes = resumes
        self._restarts = 0
        self._has_had_card_fault = False
        self._cards: dict[int, gpus.GPU] = {}  # those that it may choose from, in the order of the ranks
        if options.chooses_cards and self._is_alone and options.connection.device != "cpu":
            self._cards = gpus.visible_gpus()
        if options.ranks < len(self._cards):
            self._use(sorted(self._cards, key=lambda index: -self._cards[index].mebibytes))
        if options.chooses_ranks and self._cards:
            self._limit_ranks()  # An earlier job of the same command may have left out a card.
            self._change_connection(may_leave_out_cards=True)

    def after(self, error: RunError) -> None:
        """Prepare the next attempt and say why, or raise `error` if there is to be none."""
        text = str(error)
        times_out_of_memory = self.options.connection.times_out_of_memory
        recovers = self._resumes and self._is_alone
        if isinstance(error, CardsLeftOut):
            self._leave_out(error.ranks, error.harm)
        elif isinstance(error, UserError):
            raise error
        elif isinstance(error, RankError) and explanations.is_unusable_card(text) and self._has_a_card_to_spare():
            self._leave_out([error.index], "the job would fail, since this torch build cannot use it")
        elif recovers and explanations.is_out_of_memory(text) and times_out_of_memory < _MOST_TIMES_OUT_OF_MEMORY:
            log.warning("A card ran out of memory. Measuring it again, to go on with a plan that needs less.")
            self._change_connection(times_out_of_memory=times_out_of_memory + 1)
        elif self._restarts < self.options.max_restarts:
            self._restarts += 1
            log.warning("%s\nRestarting (%d of %d).", error, self._restarts, self.options.max_restarts)
        elif recovers and explanations.is_card_fault(text) and not self._has_had_card_fault:
            self._has_had_card_fault = True
            log.warning("%s\nResuming from the latest checkpoint, once.", error)
        else:
            raise error

    def _has_a_card_to_spare(self) -> bool:
        return len(self._cards) > (1 if self.options.chooses_ranks else self.options.ranks)

    def _leave_out(self, ranks: list[int], harm: str) -> None:
        indices = list(self._cards)
        left_out = [indices[rank] for rank in ranks]
        names = " and ".join(f"card {index} ({self._cards[index].name})" for index in left_out)
        log.warning("Leaving out %s. Otherwise %s. --gpus chooses the cards yourself.", names, harm)
        self._use([index for index in indices if index not in left_out])
        self._limit_ranks()

    def _limit_ranks(self) -> None:
        self.options = replace(self.options, ranks=min(self.options.ranks, len(self._cards)))

    def _use(self, indices: list[int]) -> None:
        if indices != list(self._cards):
            self._cards = {index: self._cards[index] for index in indices}
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, indices))

    def _change_connection(self, **changes: int) -> None:
        self.options = replace(self.options, connection=replace(self.options.connection, **changes))  # type: ignore[arg-type]
