//! When a schedule is due.

use std::{fmt, time::Duration};

use croner::{
    Cron,
    parser::{CronParser, FixedTimeRule, Seconds, Year},
};
use jiff::tz::TimeZone;
use rhizo_schemas::{Timestamp, fleet::Span};

/// A cron expression in a time zone, or an interval.
#[derive(Clone, Debug)]
pub enum Timing {
    Cron { typed: String, cron: Box<Cron>, zone: TimeZone },
    Every(Duration),
}

impl Timing {
    /// Without a `zone`, it is in this machine's. The error has the key that is wrong.
    pub fn cron(expression: &str, zone: Option<&str>) -> Result<Self, (&'static str, String)> {
        let zone = match zone.map(str::trim) {
            Some(name) => TimeZone::get(name).map_err(|_| {
                ("timezone", format!("no time zone is named {name:?}; write it like \"Europe/Berlin\" or \"UTC\""))
            })?,
            None => TimeZone::system(),
        };
        let typed = expression.split_whitespace().collect::<Vec<_>>().join(" ");
        let overshoots = |(field, units): (&str, u32)| {
            field.split_once('/').is_some_and(|(_, step)| step.parse::<u32>().is_ok_and(|step| step > units))
        };
        if typed.split(' ').zip([60, 24]).any(overshoots) {
            return Err((
                "cron",
                "a step begins afresh in each hour or day; for a longer interval, use `every`".into(),
            ));
        }
        // As in cron itself, "30 2,14 * * *" names times of day, and so runs once when the clocks change.
        let parser = CronParser::builder()
            .seconds(Seconds::Disallowed)
            .year(Year::Disallowed)
            .sloppy_ranges(true)
            .fixed_time_rule(FixedTimeRule::NoWildcard)
            .build();
        let cron = parser.parse(&typed).map_err(|error| {
            let form = "write minute, hour, day, month and weekday, like \"0 3 * * MON-FRI\", and a range that wraps round as two, like \"22-23,0-6\"";
            ("cron", format!("{}; {form}", error.to_string().trim_end_matches('.')))
        })?;
        let timing = Self::Cron { typed, cron: Box::new(cron), zone };
        match timing.first_after(Timestamp::default()) {
            Some(_) => Ok(timing),
            None => Err(("cron", "there is no such day, so it would never run".into())),
        }
    }

    pub fn every(interval: Duration) -> Result<Self, (&'static str, String)> {
        if interval < Duration::from_secs(1) {
            return Err(("every", "it must be at least \"1s\"".into()));
        }
        Ok(Self::Every(interval))
    }

    /// The first occurrence of a schedule that begins now.
    pub fn first_after(&self, now: Timestamp) -> Option<Timestamp> {
        self.next(now, now)
    }

    /// The first occurrence after `now`, given an earlier one. Lateness does not shift an interval.
    pub fn next(&self, earlier: Timestamp, now: Timestamp) -> Option<Timestamp> {
        match self {
            Self::Every(interval) => {
                let into_interval = now.since(earlier).as_millis() % interval.as_millis();
                Some(now + (*interval - Duration::from_millis(into_interval as u64)))
            }
            Self::Cron { cron, zone, .. } => {
                let second = jiff::Timestamp::from_second((now.millis() / 1000).cast_signed()).ok()?;
                let next = cron.find_next_occurrence(&second.to_zoned_datetime(zone.clone()), false).ok()?;
                u64::try_from(next.timestamp().as_millisecond()).ok().map(Timestamp::from)
            }
        }
    }
}

impl fmt::Display for Timing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cron { typed, zone, .. } => write!(f, "{typed} ({})", zone.iana_name().unwrap_or("local time")),
            Self::Every(interval) => write!(f, "every {}", Span(*interval)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(time: &str) -> Timestamp {
        time.parse::<jiff::Timestamp>().unwrap().as_millisecond().cast_unsigned().into()
    }

    fn occurrences<const N: usize>(expression: &str, from: &str) -> [Timestamp; N] {
        let timing = Timing::cron(expression, Some("Europe/Berlin")).unwrap();
        let mut now = at(from);
        std::array::from_fn(|_| {
            now = timing.first_after(now).unwrap();
            now
        })
    }

    #[test]
    fn a_time_of_day_that_the_clocks_skip_or_repeat_runs_once() {
        let spring = ["2027-03-27T02:30+01:00", "2027-03-28T03:00+02:00", "2027-03-29T02:30+02:00"];
        assert_eq!(occurrences("30 2 * * *", "2027-03-27T00:00Z"), spring.map(at));
        let autumn = ["2027-10-31T02:30+02:00", "2027-10-31T14:30+01:00", "2027-11-01T02:30+01:00"];
        assert_eq!(occurrences("30 2,14 * * *", "2027-10-30T22:00Z"), autumn.map(at));
    }

    #[test]
    fn a_run_that_is_late_into_the_repeated_hour_is_not_followed_by_its_twin() {
        assert_eq!(occurrences("30 2 * * *", "2027-10-31T02:10+01:00"), [at("2027-11-01T02:30+01:00")]);
    }

    #[test]
    fn an_hourly_schedule_runs_in_each_real_hour() {
        let hours = ["2027-10-31T02:00+02:00", "2027-10-31T02:00+01:00", "2027-10-31T03:00+01:00"];
        assert_eq!(occurrences("0 * * * *", "2027-10-31T01:30+02:00"), hours.map(at));
    }

    #[test]
    fn lateness_does_not_shift_an_interval() {
        let hourly = Timing::every(Duration::from_secs(3600)).unwrap();
        assert_eq!(hourly.next(at("2027-01-01T00:20Z"), at("2027-01-01T05:45Z")), Some(at("2027-01-01T06:20Z")));
    }
}
