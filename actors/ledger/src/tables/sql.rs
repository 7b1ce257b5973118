//! Typed statements: the project's ids go in, and tuples or rows come out.

use rhizo_schemas::{ApprovalId, Digest, MailId, Name, Outcome, PublicKey, SessionId, TaskId, Timestamp};
use rusqlite::{
    Connection, OptionalExtension, Row, ToSql,
    types::{FromSql, FromSqlError, FromSqlResult, ToSqlOutput, ValueRef},
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{job::Rest, rules::json};

pub(crate) type Sql<T> = rusqlite::Result<T>;

/// A connection inside a transaction.
#[derive(Clone, Copy)]
pub struct Db<'a>(pub(crate) &'a Connection);

impl Db<'_> {
    /// Runs a statement, and returns how many rows it changed.
    pub(crate) fn run(&self, sql: &str, params: &[&dyn Param]) -> Sql<usize> {
        self.0.prepare_cached(sql)?.execute(bound(params))
    }

    /// Runs an `INSERT`, and returns the new row's number.
    pub(crate) fn insert(&self, sql: &str, params: &[&dyn Param]) -> Sql<i64> {
        self.0.prepare_cached(sql)?.insert(bound(params))
    }

    pub(crate) fn first<T: FromRow>(&self, sql: &str, params: &[&dyn Param]) -> Sql<Option<T>> {
        self.0.prepare_cached(sql)?.query_row(bound(params), T::from_row).optional()
    }

    pub(crate) fn all<T: FromRow>(&self, sql: &str, params: &[&dyn Param]) -> Sql<Vec<T>> {
        self.0.prepare_cached(sql)?.query_map(bound(params), T::from_row)?.collect()
    }

    /// Undoes the open transaction, if there is one.
    pub(crate) fn roll_back(&self) {
        if !self.0.is_autocommit() {
            // SQLite undoes it anyway when the connection closes.
            let _ = self.run("ROLLBACK", &[]);
        }
    }

    /// Reads every page, and returns the first fault.
    pub(crate) fn damage(&self) -> Sql<Option<String>> {
        let found = self.first::<String>("PRAGMA main.quick_check(1)", &[])?.filter(|finding| finding != "ok");
        Ok(found.map(|finding| format!("it is malformed ({})", finding.lines().last().unwrap_or_default())))
    }

    /// Visits rows without holding them all.
    pub(crate) fn each<T: FromRow>(&self, sql: &str, mut visit: impl FnMut(T) -> Sql<()>) -> Sql<()> {
        self.0.prepare(sql)?.query_map([], T::from_row)?.try_for_each(|row| visit(row?))
    }
}

fn bound<'a>(params: &'a [&dyn Param]) -> impl rusqlite::Params + 'a {
    struct Bound<'a>(&'a dyn Param);

    impl ToSql for Bound<'_> {
        fn to_sql(&self) -> Sql<ToSqlOutput<'_>> {
            Ok(self.0.param())
        }
    }

    rusqlite::params_from_iter(params.iter().map(|param| Bound(*param)))
}

/// Like `ToSql`, which cannot be implemented here for another crate's types.
pub(crate) trait Param {
    fn param(&self) -> ToSqlOutput<'_>;
}

/// rusqlite's `FromSql`, for the same types.
pub(crate) trait Column: Sized {
    fn column(value: ValueRef<'_>) -> FromSqlResult<Self>;
}

pub(crate) trait FromRow: Sized {
    fn from_row(row: &Row<'_>) -> Sql<Self>;
}

pub(crate) fn column<T: Column>(row: &Row<'_>, index: usize) -> Sql<T> {
    let value = row.get_ref(index)?;
    T::column(value).map_err(|error| rusqlite::Error::FromSqlConversionFailure(index, value.data_type(), error.into()))
}

/// A value stored as JSON text.
pub(crate) struct Json<T>(pub(crate) T);

macro_rules! stored {
    ($($type:ty: |$this:ident| $param:expr, |$value:ident| $column:expr;)*) => {$(
        impl Param for $type {
            fn param(&self) -> ToSqlOutput<'_> {
                let $this = self;
                $param.into()
            }
        }

        impl Column for $type {
            fn column($value: ValueRef<'_>) -> FromSqlResult<Self> {
                $column
            }
        }
    )*};
}

macro_rules! stored_as_blob {
    ($($type:ty),*) => {
        stored!($($type: |id| id.as_bytes().as_slice(), |value| FromSql::column_result(value).map(Self::from_bytes);)*);
    };
}

stored_as_blob!(ApprovalId, Digest, MailId, PublicKey, SessionId, TaskId);
stored! {
    bool: |flag| *flag, |value| FromSql::column_result(value);
    i64: |number| *number, |value| FromSql::column_result(value);
    u32: |number| *number, |value| FromSql::column_result(value);
    String: |text| text.as_str(), |value| FromSql::column_result(value);
    Vec<u8>: |bytes| bytes.as_slice(), |value| FromSql::column_result(value);
    [u8; 64]: |bytes| bytes.as_slice(), |value| FromSql::column_result(value);
    Timestamp: |time| time.millis().cast_signed(), |value| Ok(value.as_i64()?.cast_unsigned().into());
    Name: |name| name.as_str(), |value| value.as_str()?.parse().map_err(FromSqlError::other);
    Rest: |rest| *rest as u8, |value| [Rest::Awake, Rest::Parked, Rest::InLine].get(usize::from(u8::column_result(value)?)).copied().ok_or(FromSqlError::InvalidType);
    Outcome: |outcome| outcome.as_str(), |value| serde_json::from_value(value.as_str()?.into()).map_err(FromSqlError::other);
}

impl Param for &str {
    fn param(&self) -> ToSqlOutput<'_> {
        (*self).into()
    }
}

impl<T: Param> Param for Option<T> {
    fn param(&self) -> ToSqlOutput<'_> {
        self.as_ref().map_or(ToSqlOutput::Borrowed(ValueRef::Null), T::param)
    }
}

impl<T: Column> Column for Option<T> {
    fn column(value: ValueRef<'_>) -> FromSqlResult<Self> {
        if value == ValueRef::Null { Ok(None) } else { T::column(value).map(Some) }
    }
}

impl<T: Serialize> Param for Json<T> {
    fn param(&self) -> ToSqlOutput<'_> {
        json::text(&self.0).into()
    }
}

impl<T: DeserializeOwned> Column for Json<T> {
    fn column(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map(Json).map_err(FromSqlError::other)
    }
}

impl<T: Column> FromRow for T {
    fn from_row(row: &Row<'_>) -> Sql<Self> {
        column(row, 0)
    }
}

macro_rules! tuple_rows {
    ($(($($type:ident $index:literal),*))*) => {$(
        impl<$($type: Column),*> FromRow for ($($type,)*) {
            fn from_row(row: &Row<'_>) -> Sql<Self> {
                Ok(($(column::<$type>(row, $index)?,)*))
            }
        }
    )*};
}

tuple_rows!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4));
