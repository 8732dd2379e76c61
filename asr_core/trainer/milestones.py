"""Settings that count steps or epochs, and whether they suit the length of the run."""

from asr_core.config import RunConfig
from asr_core.data.load.plan import Plan
from asr_core.models.base import SpeechModel
from asr_core.optim.optimization import Optimization
from asr_core.optim.schedules import SCHEDULE_KEYS
from asr_core.trainer.state import Progress

# A decay that is this far along has done its work, and a length in epochs is only an estimate.
_NEARLY_DECAYED = 0.95


class Milestones:
    """A comparison of the run's length with its warm-ups, decays and other timed settings."""

    def __init__(
        self,
        cfg: RunConfig,
        model: SpeechModel,
        optimization: Optimization,
        plan: Plan,
        progress: Progress,
    ) -> None:
        self._cfg = cfg
        self._model = model
        self._optimization = optimization
        self._plan = plan
        self._progress = progress

    @property
    def last_step(self) -> int:
        """The step at which the run will end. It is an estimate if train.max_epochs ends it."""
        return self._progress.last_step(self._cfg.train, self._plan)

    def describe_parameters(self) -> str:
        """Count the model's parameters, and those that the run trains before it ends."""
        total = sum(param.numel() for param in self._model.parameters())
        trained = self._count_trained(self.last_step)
        details = [f"{_format_count(trained)} trained"] if trained < total else []
        frozen = self._model.freeze_updates
        if self._progress.step < frozen < self.last_step:
            at_first = self._count_trained(frozen)
            if at_first < trained:
                details.append(f"only {_format_count(at_first)} trained up to step {frozen}")
        description = f"{_format_count(total)} parameters"
        if details:
            description += f" ({'; '.join(details)})"
        return description

    def expected_shortfall(self) -> str:
        """Say what the run will not reach, for its start. Empty if it will reach everything."""
        if self._progress.is_finished(self._cfg.train):
            return ""
        last_step = self.last_step
        about = "" if last_step == self._cfg.train.max_steps else "about "
        return self._shortfall(f"This run will end at {about}step {last_step}", last_step)

    def expected_standstill(self) -> str:
        """Say how many updates will come after the learning rate has fallen to 0, if any will."""
        schedule = self._optimization.schedule
        config = schedule.config
        if schedule.factor or config.final_scale > 0:
            return ""
        remaining = self.last_step - self._progress.step
        until_zero = max(0, config.warmup_steps + config.decay_steps - schedule.steps)
        if remaining <= until_zero:
            return ""
        return (
            f"The learning rate is 0 after step {self._progress.step + until_zero}, so the last "
            f"{remaining - until_zero} updates will change nothing. Raise schedule.decay_steps or "
            "schedule.final_scale, or warm up again with checkpoint.reset_lr_scheduler=true."
        )

    def shortfall(self) -> str:
        """Say what the run has not reached, for its closing summary. Empty if there is nothing."""
        step = self._progress.step
        return self._shortfall(f"This run has ended at step {step}", step)

    def _shortfall(self, ending: str, last_step: int) -> str:
        if last_step == 0:  # The user has asked for the untrained model.
            return ""
        missed = [
            *self._missed_by_model(last_step),
            *self._missed_by_schedule(last_step),
            *self._missed_by_average(last_step),
        ]
        if not missed:
            return ""
        train = self._cfg.train
        is_by_steps = train.max_epochs is None or last_step == train.max_steps
        length = "train.max_steps" if is_by_steps else "train.max_epochs"
        if self._progress.is_out_of_patience(train):
            length = "train.patience"
        remedy = "Lower them" if self._progress.has_left_loop else f"Lower them, or raise {length}"
        heading = f"{ending}, too soon for these settings. {remedy}:"
        return "\n  ".join([heading, *missed])

    def _missed_by_model(self, last_step: int) -> list[str]:
        missed = []
        frozen = self._model.freeze_updates
        if frozen >= last_step:
            missed.append(f"model.freeze_updates={frozen}: the encoder never thaws")
        # The loss's settings are the recipe's. The shipped recipes warm up only these two terms.
        loss = getattr(self._cfg, "loss", None)
        warmup = getattr(loss, "warmup_steps", 0)
        terms = []
        if getattr(self._model, "transducer", None):
            terms.append("the pruned transducer loss")
        if getattr(loss, "consistency_weight", 0):
            terms.append("the consistency loss")
        if terms and warmup > last_step:
            missed.append(
                f"loss.warmup_steps={warmup}: the warm-up of {' and '.join(terms)} stops at "
                f"{_format_percent(last_step / warmup)}"
            )
        return missed

    def _missed_by_schedule(self, last_step: int) -> list[str]:
        schedule = self._optimization.schedule
        if schedule.factor:
            return []
        config = schedule.config
        keys = SCHEDULE_KEYS[config.name]
        remaining = last_step - self._progress.step
        steps = schedule.steps + remaining  # After a reset this differs from the run's step.
        missed = []
        if "warmup_steps" in keys and config.warmup_steps > steps:
            missed.append(
                f"schedule.warmup_steps={config.warmup_steps}: the learning rate's warm-up stops "
                f"at {_format_percent(steps / config.warmup_steps)}"
            )
        if "decay_steps" in keys and config.final_scale < 1:
            stages = [key for key in ("hold_steps", "decay_steps") if key in keys]
            named = ", ".join(f"schedule.{key}={getattr(config, key)}" for key in stages)
            start = config.warmup_steps + (config.hold_steps if "hold_steps" in keys else 0)
            done = (steps - start) / config.decay_steps
            if done <= 0:
                missed.append(f"{named}: the learning rate never decays")
            elif done < _NEARLY_DECAYED:
                missed.append(
                    f"{named}: the learning rate's decay stops at {_format_percent(done)}"
                )
        if "first_decay_epoch" in keys and config.decay_per_epoch < 1:
            last_epoch = schedule.epoch + self._epochs_entered(remaining)
            if last_epoch < config.first_decay_epoch * config.epoch_length:
                missed.append(
                    f"schedule.first_decay_epoch={config.first_decay_epoch}, schedule.epoch_length="
                    f"{config.epoch_length}: the learning rate never decays by the epoch"
                )
        return missed

    def _missed_by_average(self, last_step: int) -> list[str]:
        average = self._optimization.average
        decay = self._cfg.train.ema_decay
        if average is None or decay is None:
            return []
        span = round(1 / (1 - decay))
        if span <= average.updates + last_step - self._progress.step:
            return []
        return [
            f"train.ema_decay={decay}: the moving average spans {span} updates, so it is still "
            "close to the mean of all, the first ones included"
        ]

    def _epochs_entered(self, updates: int) -> int:
        """Count the epochs that begin after the current one, within so many further updates."""
        epoch, update = self._progress.position
        return (update + updates - 1) // self._plan.updates_in(epoch)

    def _count_trained(self, step: int) -> int:
        """Count the parameters that get gradients at that step."""
        model = self._model
        params = self._optimization.gradients.params
        before = {param: param.requires_grad for param in model.parameters()}
        if not model.freeze_updates and all(param.requires_grad for param in params):
            return sum(param.numel() for param in params)
        current_step = model.current_step
        model.set_step(step)  # The model may freeze or unfreeze layers here.
        waiting = set(model.waiting_parameters() if step <= model.freeze_updates else ())
        count = sum(x.numel() for x in params if x.requires_grad and x not in waiting)
        model.set_step(current_step)
        for param, was_trained in before.items():
            param.requires_grad_(was_trained)
        return count


def _format_count(count: int) -> str:
    return f"{count / 1e6:.2f} M" if count >= 10_000 else f"{count:,}"


def _format_percent(share: float) -> str:
    return f"{100 * share:.3g} %"
