use std::time::Instant;

use anyhow::Result;

use crate::programs::Program;
use crate::{Cluster, run};

/// One step of a demo or a scenario, and the time since it began.
pub struct Step(Instant);

impl Step {
    /// Prints its title.
    pub fn begin(title: &str) -> Self {
        println!("\n== {title}");
        Self(Instant::now())
    }

    /// Prints what has come of it.
    pub fn end(&self, outcome: &str) {
        println!("\n   After {:.1} s: {outcome}.", self.0.elapsed().as_secs_f64());
    }
}

impl Cluster {
    /// Prints a kubectl command, and what it prints.
    pub(crate) async fn show(&self, namespace: &str, line: &str) -> Result<()> {
        println!("\n   {}$ kubectl -n {namespace} {line}", self.name);
        let output =
            run(self.tool(Program::Kubectl)?.args(["-n", namespace]).args(line.split(' '))).await?;
        let notes = output.stderr.clone();
        indent(&(output.success()? + &notes));
        Ok(())
    }
}

pub(crate) fn indent(text: &str) {
    text.lines().for_each(|line| println!("{}", format!("   {line}").trim_end()));
}
