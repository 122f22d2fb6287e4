"""`best_of` and beam search on any engine, made of ordinary requests called trials."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..output.processor import OutputProcessor
from ..prompt import Prompt
from ..request import (
    Delta,
    Engine,
    Event,
    Request,
    SampledToken,
    SamplingParams,
    Search,
    StopConditions,
)
from ..vocabulary import Vocabulary

Reply = Sequence[Delta]


class _BestOf:
    def __init__(self, request: Request, search: Search) -> None:
        sampling = replace(request.sampling, logprobs=request.sampling.logprobs or 0)
        self._trials = replace(request, sampling=sampling, search=None).copies(search.width)
        self._replies: Sequence[Reply] = ()

    def trials(self) -> list[Request]:
        """Return the requests of the next round, or none if the search is over."""
        return [] if self._replies else self._trials

    def record(self, replies: Sequence[Reply]) -> None:
        self._replies = replies

    def ranking(self) -> list[Reply]:
        def logprob(reply: Reply) -> float:
            return sum(choice.logprob or 0 for delta in reply for choice in delta.choices)

        return sorted(self._replies, key=logprob, reverse=True)


@dataclass(frozen=True)
class _Beam:
    output: OutputProcessor
    deltas: tuple[Delta, ...] = ()
    logprob: float = 0.0


class _BeamSearch:
    def __init__(self, request: Request, search: Search, vocabulary: Vocabulary) -> None:
        self._request = request
        self._search = search
        self._running = [_Beam(OutputProcessor(request, vocabulary))]
        self._finished: list[_Beam] = []

    def trials(self) -> list[Request]:
        request = self._request
        # Ask for enough candidates to fill the beams even if every stop token is among them.
        needed = max(2 * self._search.width, self._search.width + len(request.stopping.tokens))
        sampling = SamplingParams(
            temperature=0, logprobs=max(needed, request.sampling.logprobs or 0)
        )
        return [
            Request(
                Prompt(*request.prompt.parts, beam.output.tokens),
                sampling,
                StopConditions(max_tokens=1),
                lora=request.lora,
                cache_salt=request.cache_salt,
                given_reply=len(beam.output.tokens),
            )
            for beam in self._running
        ]

    def record(self, replies: Sequence[Reply]) -> None:
        if not self._running[0].deltas:
            self._running[0].output.cached_tokens = replies[0][-1].cached_tokens
        ends, shown = self._request.stopping.tokens, self._request.sampling.logprobs or 0
        candidates = [
            (beam.logprob + logprob, beam, SampledToken(token, logprob, options[:shown]))
            for beam, reply in zip(self._running, replies, strict=True)
            for options in [reply[-1].choices[0].alternatives]
            for token, logprob in options
            if token not in ends or beam.output.may_stop
        ]
        candidates.sort(key=lambda candidate: candidate[0], reverse=True)
        self._running = []
        for rank, (logprob, parent, choice) in enumerate(candidates):
            output = parent.output.fork()
            beam = _Beam(output, (*parent.deltas, output.append(choice)), logprob)
            if not beam.deltas[-1].finish:
                self._running.append(beam)
            elif rank < self._search.width:
                self._finished.append(beam)
            if len(self._running) == self._search.width:
                break
        self._finished.sort(key=self._score, reverse=True)
        del self._finished[self._search.width :]
        if self._is_done():
            self._running = []

    def ranking(self) -> list[Reply]:
        return [beam.deltas for beam in self._finished]

    def _is_done(self) -> bool:
        if len(self._finished) < self._search.width:
            return False
        worst = self._score(self._finished[-1])
        return self._search.early_stopping or all(self._score(b) <= worst for b in self._running)

    def _score(self, beam: _Beam) -> float:
        """Return the length-penalised log-probability. As in vLLM, the prompt counts, EOS not."""
        tokens = beam.output.tokens
        length = len(self._request.prompt) + len(tokens)
        if tokens[-1] in self._request.stopping.tokens:
            length -= 1
        return float(beam.logprob / length**self._search.length_penalty)


@dataclass
class _SearchState:
    strategy: _BestOf | _BeamSearch
    receivers: list[Request] = field(default_factory=list)
    replies: dict[Request, list[Delta]] = field(default_factory=dict)
    unfinished: set[Request] = field(default_factory=set)


class Searches:
    """Adds searches to an engine. Requests that share a `Search` get its results, best first."""

    def __init__(self, engine: Engine, vocabulary: Vocabulary) -> None:
        self._engine = engine
        self._vocabulary = vocabulary
        self._running: dict[Search, _SearchState] = {}
        self._search_of: dict[Request, Search] = {}

    @property
    def engine(self) -> Engine:
        return self._engine

    def add(self, request: Request) -> None:
        search = request.search
        if search is None:
            self._engine.add(request)
            return
        if search not in self._running:
            self._running[search] = _SearchState(
                _BeamSearch(request, search, self._vocabulary)
                if search.uses_beams
                else _BestOf(request, search)
            )
            try:
                self._start_round(search)
            except Exception:
                self._end(search)
                raise
        self._running[search].receivers.append(request)

    def abort(self, request: Request) -> None:
        if request.search is None:
            self._engine.abort(request)
            return
        receivers = self._running[request.search].receivers
        receivers.remove(request)
        if not receivers:
            self._end(request.search)

    def step(self) -> list[Event]:
        events: list[Event] = []
        stepped = self._engine.step()
        trials = [(self._search_of.get(request), request, delta) for request, delta in stepped]
        for search, request, delta in trials:
            if search is None:
                events.append((request, delta))
            elif delta.is_final:  # The engine has dropped it, so `_end` must not abort it.
                self._running[search].unfinished.remove(request)
        for search, request, delta in trials:
            if search is not None and search in self._running:
                events += self._record(search, request, delta)
        return events

    def run_idle_task(self) -> bool:
        return self._engine.run_idle_task()

    def close(self) -> None:
        self._engine.close()

    def _record(self, search: Search, trial: Request, delta: Delta) -> list[Event]:
        running = self._running[search]
        if delta.error:
            return self._fail(search, delta.error)
        running.replies[trial].append(delta)
        if not delta.finish or not all(own and own[-1].finish for own in running.replies.values()):
            return []
        try:
            running.strategy.record(list(running.replies.values()))
            self._start_round(search)
        except Exception as error:
            return self._fail(search, error)
        if running.unfinished:
            return []
        self._end(search)
        results = zip(running.receivers, running.strategy.ranking(), strict=False)
        return [(receiver, delta) for receiver, reply in results for delta in reply]

    def _start_round(self, search: Search) -> None:
        running = self._running[search]
        self._forget_trials(running)
        for trial in running.strategy.trials():
            self._engine.add(trial)
            self._search_of[trial] = search
            running.replies[trial] = []
            running.unfinished.add(trial)

    def _fail(self, search: Search, error: Exception) -> list[Event]:
        receivers = self._running[search].receivers
        self._end(search)
        return [(receiver, Delta(error=error)) for receiver in receivers]

    def _end(self, search: Search) -> None:
        running = self._running.pop(search)
        for trial in running.unfinished:
            self._engine.abort(trial)
        self._forget_trials(running)

    def _forget_trials(self, running: _SearchState) -> None:
        for trial in running.replies:
            del self._search_of[trial]
        running.replies = {}
