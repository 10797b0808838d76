//! Reads TOML values with the parsers that the flags use, so both accept the same spellings.

use std::{fmt, marker::PhantomData, str::FromStr};

use serde::{
    Deserialize, Deserializer,
    de::{Error, SeqAccess, Visitor},
};

/// A string or a number.
pub fn one<'de, D, T>(input: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: fmt::Display>,
{
    Parsed::deserialize(input).map(|Parsed(value)| Some(value))
}

/// A list, or its only item without the brackets.
pub fn many<'de, D, T>(input: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: fmt::Display>,
{
    input.deserialize_any(Items { lists: true, item: PhantomData })
}

/// Like [`one`], but a list stands for its items with commas between them.
pub fn joined<'de, D, T>(input: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: fmt::Display>,
{
    many::<D, String>(input)?.join(",").parse().map(Some).map_err(Error::custom)
}

struct Parsed<T>(T);

impl<'de, T: FromStr<Err: fmt::Display>> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let mut items = input.deserialize_any(Items { lists: false, item: PhantomData })?;
        items.pop().map(Self).ok_or_else(|| Error::custom("the value is missing"))
    }
}

struct Items<T> {
    lists: bool,
    item: PhantomData<T>,
}

impl<'de, T: FromStr<Err: fmt::Display>> Visitor<'de> for Items<T> {
    type Value = Vec<T>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(if self.lists { "a string or a list" } else { "a string or a number" })
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Vec<T>, E> {
        if text.trim().is_empty() {
            return Err(E::custom("the value is empty: fill it in, or remove its key"));
        }
        text.trim().parse().map(|value| vec![value]).map_err(E::custom)
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<Vec<T>, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<Vec<T>, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<T>, A::Error> {
        if !self.lists {
            return Err(Error::custom("this key takes one value, not a list"));
        }
        let mut items = Vec::new();
        while let Some(Parsed(item)) = list.next_element()? {
            items.push(item);
        }
        Ok(items)
    }
}
