//! Refuses `swml run --wire`. In a PyTorch program, the start-up hook turns the plugin off instead.

use std::{env, sync::LazyLock};

pub const REFUSAL: &str = "`swml run --wire` cannot work with NCCL's plugin, as NCCL does not say \
                           which of its sums are gradients: leave --wire out";

pub static IS_ASKED_FOR: LazyLock<bool> =
    LazyLock::new(|| env::var_os("SWML_RUN_WIRE").is_some_and(|it| !it.is_empty()));
