"""Parsing of dates and times to days since 1970-01-01."""

import polars as pl

from rachel.tables.schema.numbers import normalize_width

_SECONDS_PER_DAY = 86_400
_DAY_RANGE = -719_162, 2_932_897  # the years 1 to 9999. Databases store "infinity" as a date outside it
_SERIAL_EPOCH = 25_569  # a spreadsheet's number for 1970-01-01
_TICKS_PER_SECOND = {"ms": 1e3, "us": 1e6, "ns": 1e9}
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_TIME = (
    r"(?:^|t|,?\s+)(?<hour>\d\d?):(?<minute>\d\d)(?::(?<second>\d\d(?:\.\d+)?))?\s*(?<meridiem>[ap]m)?\s*"
    r"(?:z|utc|gmt|(?<offset_sign>[-+])(?<offset_hour>\d\d):?(?<offset_minute>\d\d)?)?$"
).replace(r"\d", "[0-9]")  # digits of other scripts cannot be cast to numbers
# Applied in order, to reduce a date to three fields joined by "-".
_REWRITES = (
    (r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+|\.$", ""),
    (r"(\d)(?:st|nd|rd|th)\b", "$1"),
    (rf"({_MONTH})[a-z]+", "$1"),
    (r"^((?:19|20)\d\d)(\d\d)(\d\d)$", "$1-$2-$3"),
    (r"^((?:19|20)\d\d)[-/](\d\d?)$", "$1-$2-1"),
    (rf"^({_MONTH}|\d\d?)[-/\s]+(\d{{4}})$", "$2-$1-1"),
    (r"[-/.,\s]+", "-"),
    (r"^(\w{1,3}-\w+)-69$", "$1-1969"),  # POSIX reads the years 69 to 99 as 19xx; Polars starts at 70
)


def _parse_calendar_dates(cells: pl.Series) -> pl.DataFrame:
    """Return the columns `has_date`, `day_first` and `month_first`: the day number under each field order."""
    date_parts = normalize_width(cells).str.to_lowercase().str.replace(_TIME, "")
    text = distinct = date_parts.unique()
    for pattern, replacement in _REWRITES:
        text = text.str.replace_all(pattern, replacement)
    date = pl.col("date")

    def parse_formats(numeric_format: str) -> pl.Expr:
        formats = [(r"^\d{4}-", "%Y-%m-%d"), (r"^\d{4}-", "%Y-%b-%d")] + [
            (rf"^(\d\d?|[a-z]+)-\w+-\d{{{digit_count}}}$", f"{prefix}-{year}")
            for prefix in (numeric_format, "%d-%b", "%b-%d")
            for digit_count, year in ((4, "%Y"), (2, "%y"))
        ]
        return pl.coalesce(
            pl.when(date.str.contains(shape)).then(date).str.to_date(date_format, strict=False)
            for shape, date_format in formats
        ).cast(pl.Float64)

    dates = text.to_frame("date")
    dates = dates.select(has_date=date != "", day_first=parse_formats("%d-%m"), month_first=parse_formats("%m-%d"))
    return dates[date_parts.replace_strict(distinct, range(len(distinct)), return_dtype=pl.UInt32)]


def parse_dates(cells: pl.Series, day_first: bool, utc: bool = True) -> pl.Series:
    """Return Float64 days, with null for an invalid date. A time alone is on day 0. `utc` subtracts UTC offsets."""
    distinct = cells.drop_nulls().unique()
    fields = normalize_width(distinct).str.to_lowercase().str.extract_groups(_TIME).struct.unnest()
    hour, minute, second, offset_hour, offset_minute = (
        pl.col(name).cast(pl.Float64) for name in ("hour", "minute", "second", "offset_hour", "offset_minute")
    )
    hour = pl.when(pl.col("meridiem").is_null()).then(hour).otherwise(hour % 12 + 12 * (pl.col("meridiem") == "pm"))
    seconds = 3600 * hour + 60 * minute + second.fill_null(0)
    if utc:
        offset = 3600 * offset_hour.fill_null(0) + 60 * offset_minute.fill_null(0)
        seconds -= pl.when(pl.col("offset_sign") == "-").then(-offset).otherwise(offset)
    time = pl.when(hour <= 24, minute < 60).then(seconds / _SECONDS_PER_DAY)
    date = pl.col("day_first" if day_first else "month_first")
    days = pl.when(~pl.col("has_date")).then(time).when(hour.is_null()).then(date).otherwise(date + time)
    parsed = fields.hstack(_parse_calendar_dates(distinct)).select(days).to_series()
    return cells.replace_strict(distinct, parsed, default=None, return_dtype=pl.Float64)


def parse_date_serials(cells: pl.Series) -> pl.Series:
    """Return Float64 days for a spreadsheet's day numbers from 10000 (1927) to 69999 (2091), and null otherwise."""
    serials = cells.str.extract(r"^([1-6]\d{4}(?:[.,]\d+)?)$").str.replace(",", ".", literal=True)
    return serials.cast(pl.Float64, strict=False) - _SERIAL_EPOCH


def convert_temporal(cells: pl.Series, utc: bool) -> pl.Series:
    """Return a Date, Datetime or Time series as Float64 days. Without `utc`, a zoned time counts as local time."""
    ticks_per_day = 1e9 * _SECONDS_PER_DAY if cells.dtype == pl.Time else 1.0
    if isinstance(cells.dtype, pl.Datetime):
        ticks_per_day = _TICKS_PER_SECOND[cells.dtype.time_unit] * _SECONDS_PER_DAY
        if not utc and cells.dtype.time_zone:
            cells = cells.dt.replace_time_zone(None)
    days = cells.to_physical().cast(pl.Float64) / ticks_per_day
    return days.set(~days.is_between(*_DAY_RANGE), None)


def detect_day_first(cells: pl.Series) -> tuple[bool | None, bool]:
    """Return whether the day precedes the month (None without evidence), and whether the order changes any date."""
    candidates = cells.filter(cells.str.contains(r"^\D*\d\d?\D")).unique()
    if candidates.is_empty():
        return None, False
    _, day_first, month_first = _parse_calendar_dates(candidates)
    if (day_first.is_null() != month_first.is_null()).any():
        return day_first.null_count() <= month_first.null_count(), True
    is_dotted = candidates.str.contains(r"^\D*\d\d?\.\s*\d").all()  # no locale writes month.day.year
    return True if is_dotted else None, (day_first != month_first).any()
