//! One figure, measured once a round.

use serde::Serialize;

#[derive(Clone, Default, Serialize)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn of<T>(rounds: &[T], figure: impl Fn(&T) -> f64) -> Self {
        Self(rounds.iter().map(figure).collect())
    }

    /// Round by round, so that drift of the machine between rounds cancels.
    pub fn over(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(a, b)| a / b).collect())
    }

    /// Round by round.
    pub fn minus(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(a, b)| a - b).collect())
    }

    /// This, `min` and `max` are NaN without samples.
    pub fn median(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        match sorted.len() {
            0 => f64::NAN,
            count => f64::midpoint(sorted[(count - 1) / 2], sorted[count / 2]),
        }
    }

    pub fn min(&self) -> f64 {
        self.0.iter().copied().fold(f64::NAN, f64::min)
    }

    pub fn max(&self) -> f64 {
        self.0.iter().copied().fold(f64::NAN, f64::max)
    }

    /// The median, with the lowest and highest round if there are several.
    pub fn spread(&self, decimals: usize) -> String {
        let (median, min, max) = (self.median(), self.min(), self.max());
        match self.0.len() {
            1 => format!("{median:.decimals$}"),
            _ => format!("{median:.decimals$} ({min:.decimals$} to {max:.decimals$})"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_ignores_order_and_an_outlier() {
        assert_eq!(Samples(vec![9.0, 1.0, 2.0]).spread(1), "2.0 (1.0 to 9.0)");
        assert_eq!(Samples(vec![4.0, 1.0, 90.0, 2.0]).median(), 3.0);
    }

    #[test]
    fn ratios_pair_the_same_round() {
        let ratios = Samples(vec![10.0, 40.0, 30.0]).over(&Samples(vec![20.0, 80.0, 10.0]));
        assert_eq!(ratios.spread(1), "0.5 (0.5 to 3.0)");
    }
}
